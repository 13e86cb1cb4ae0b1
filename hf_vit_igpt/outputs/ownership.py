"""Which files in a folder this package wrote.

A folder's manifest lists them. Models, checkpoints, cards and recipes are known by their content instead.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from ..models.remote_code import CONFIG_FILES, LOCAL_PATHS_FILE, WEIGHT_FILES, read_json, saved_code
from .integrity import STATE_NAME, has_trainer_state
from .migrations import CHECKPOINT_RECORD_NAME, manifest_of_old_run

MANIFEST = ".hf-vit-igpt-files"
CARD_NAME = "README.md"
CARD_SIGNATURE = "<!-- Written by hf-vit-igpt, which rewrites this file unless this line is removed. -->"
RECIPE_NAME = "recipe.yaml"
SPARE_RECIPE_NAME = "recipe.used.yaml"  # for a folder in which recipe.yaml is the user's own
RECIPE_HEADING = "# The settings of this run, written by hf-vit-igpt."
RESULTS_NAME = "results.json"
SPLIT_NAME = "split.safetensors"
OUT_OF_FOLD_NAME = "out_of_fold.safetensors"
PAGE_NAME = "report.html"
# A folder without one of these holds nothing of ours.
MARKS = frozenset((MANIFEST, "config.json", CARD_NAME, RECIPE_NAME, SPARE_RECIPE_NAME))

# Our files are replaced in these sets: a model, what describes it, and what continues its training.
MODEL = re.compile(
    rf"(adapter_)?{WEIGHT_FILES.pattern}|\w*config\.json|\w+\.py|training_args\.bin|{LOCAL_PATHS_FILE}"
    r"|model\.(onnx(\.data)?|xml|bin)|\w*split\.safetensors|out_of_fold\.safetensors"
)
DESCRIPTION = re.compile(r"README\.md|results\.json|(curves|samples|probe)\.png|report/.*")
RUN = re.compile(r"checkpoint-\d+|samples/step-\d+\.png|adapter(/.*)?|recipe(\.used)?\.yaml|trainer_state\.json")

# A checkpoint starts with one of these files, so they identify one whose writing was interrupted.
_FIRST_CHECKPOINT_FILES = {SPLIT_NAME, CHECKPOINT_RECORD_NAME, "training_weights.safetensors"}


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""


def is_blank_card(file: Path) -> bool:
    """The card that transformers uploads, with its fields still empty."""
    content = _content(file)
    return b"This model card has been automatically generated." in content and content.count(b"Needed]") >= 30


def is_generated_card(file: Path) -> bool:
    return CARD_SIGNATURE.encode() in _content(file) or is_blank_card(file)


def own_recipe(folder: Path) -> Path | None:
    files = (folder / name for name in (RECIPE_NAME, SPARE_RECIPE_NAME))
    return next((file for file in files if _content(file).startswith(RECIPE_HEADING.encode())), None)


def holds_own_model(folder: Path) -> bool:
    return "format_version" in read_json(folder / "config.json")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_own_checkpoint(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = {file.name for file in path.iterdir() if not file.name.startswith(".")}
    if not names or names & _FIRST_CHECKPOINT_FILES:
        return True
    return holds_own_model(path) and (has_trainer_state(path) or own_recipe(path.parent) is not None)


def named_as_checkpoints(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if RUN.fullmatch(path.name)), key=step_of)


def checkpoints_in(folder: Path) -> list[Path]:
    return list(filter(is_own_checkpoint, named_as_checkpoints(folder)))


def model_files(folder: Path) -> set[str]:
    """The files of a saved model, whichever library saved it."""
    names = {*CONFIG_FILES[1:], "model.onnx", "model.onnx.data", "adapter_model.safetensors", "adapter_config.json"}
    names |= {file.name for file in folder.glob("model*") if WEIGHT_FILES.fullmatch(file.name)}
    if "model_type" in read_json(folder / "config.json"):
        names |= {"config.json", "training_args.bin", LOCAL_PATHS_FILE}
    if any("format_version" in read_json(folder / name) for name in CONFIG_FILES):
        names |= {file.name for file in saved_code(folder)}
    return {name for name in names if (folder / name).is_file()}


def recorded_files(folder: Path) -> set[str]:
    names = set()
    for line in _content(folder / MANIFEST).splitlines():
        with suppress(ValueError):  # a line that was cut short
            names.add(Path(str(json.loads(line))))
    return {name.as_posix() for name in names if not name.is_absolute() and ".." not in name.parts}


def written_files(folder: Path) -> set[str]:
    if (folder / MANIFEST).exists():
        return recorded_files(folder)
    return manifest_of_old_run(folder)


def own_files(folder: Path) -> set[str]:
    """The paths below `folder` that this package wrote. A checkpoint counts as one path."""
    names = written_files(folder) | {checkpoint.name for checkpoint in checkpoints_in(folder)}
    if holds_own_model(folder):
        names |= model_files(folder)
    if has_trainer_state(folder):
        names.add(STATE_NAME)
    if is_generated_card(folder / CARD_NAME):
        names.add(CARD_NAME)
    if recipe := own_recipe(folder):
        names.add(recipe.name)
    return names
