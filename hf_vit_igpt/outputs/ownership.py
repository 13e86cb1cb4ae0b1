"""Which files in a folder this package wrote.

A folder's manifest lists them. Models, checkpoints, cards and recipes are known by their content instead, and so is
all that a release without manifests wrote.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from ..models.remote_code import CONFIG_FILES, LOCAL_PATHS_FILE, WEIGHT_FILES, read_json, saved_code

MANIFEST = ".hf-vit-igpt-files"
CARD_NAME, RECIPE_NAMES = "README.md", ("recipe.yaml", "recipe.used.yaml")
CARD_SIGNATURE = "<!-- Written by hf-vit-igpt, which rewrites this file unless this line is removed. -->"
RECIPE_HEADING = "# The settings of this run, written by hf-vit-igpt."
STATE_NAME = "trainer_state.json"
TRAINED_ON_NAME = "trained_on.safetensors"
SPLIT_NAME = "validation_split.safetensors"
PAGE_NAME, LABEL_ISSUES_NAME = "report.html", "label_issues.json"
REPORT_FILES = ("per_class.json", "mistakes.json", "mistakes.png", "confusion_matrix.png", PAGE_NAME)
# A folder without one of these holds nothing of ours.
MARKS = frozenset((MANIFEST, "config.json", "mistakes.json", "samples.png", CARD_NAME, *RECIPE_NAMES))

# Own files that are replaced together: a model, what describes it, what continues its training, and a report.
MODEL = re.compile(
    rf"(adapter_)?{WEIGHT_FILES.pattern}|\w*config\.json|\w+\.py|training_args\.bin|{LOCAL_PATHS_FILE}"
    r"|model\.(onnx(\.data)?|xml|bin)"
)
DESCRIPTION = re.compile(
    r"README\.md|results\.json|validation_split\.safetensors|(curves|samples|probe)\.png|report/.*"
)
RUN = re.compile(r"checkpoint-\d+|samples/step-\d+\.png|adapter(/.*)?|recipe(\.used)?\.yaml|trainer_state\.json")
REPORT = re.compile("|".join(map(re.escape, REPORT_FILES)))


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
    files = (folder / name for name in RECIPE_NAMES)
    return next((file for file in files if _content(file).startswith(RECIPE_HEADING.encode())), None)


def holds_own_model(folder: Path) -> bool:
    return "format_version" in read_json(folder / "config.json")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last, so a checkpoint without one was cut short."""
    return "global_step" in read_json(checkpoint / STATE_NAME)


def is_own_checkpoint(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = {file.name for file in path.iterdir() if not file.name.startswith(".")}
    if not names or names & {TRAINED_ON_NAME, "training_weights.safetensors"}:  # these are written first
        return True
    return holds_own_model(path) and (is_whole(path) or own_recipe(path.parent) is not None)


def named_as_checkpoints(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("checkpoint-*") if RUN.fullmatch(path.name)), key=step_of)


def checkpoints_in(folder: Path) -> list[Path]:
    return list(filter(is_own_checkpoint, named_as_checkpoints(folder)))


def latest_complete_checkpoint(folder: Path) -> Path | None:
    return next(filter(is_whole, reversed(checkpoints_in(folder))), None)


def model_files(folder: Path) -> set[str]:
    """Those of a saved model, whichever library saved it."""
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


def _unrecorded_files(folder: Path) -> set[str]:
    """What a release without manifests wrote, by the traces that it left."""
    results, names = read_json(folder / "results.json"), set()
    if "train_seconds" in results:
        names |= {"results.json", "curves.png", *["samples.png"] * (results.get("task") in ("gan", "next-pixel"))}
    if "raw_pixels" in results:
        names |= {"results.json", "probe.png"}
    if is_generated_card(folder / CARD_NAME) and b"(curves.png)" in _content(folder / CARD_NAME):
        names.add("curves.png")
    if own_recipe(folder) or holds_own_model(folder):
        names |= {f"samples/{file.name}" for file in folder.glob("samples/step-[0-9]*.png")}
        names |= {"adapter"} if holds_own_model(folder / "adapter") else set()
    if own_recipe(folder / "vit") and own_recipe(folder / "igpt"):  # the quickstart
        names |= {"curves.png", "samples.png"}
    for prefix in ("", "report/"):
        if all((folder / f"{prefix}{name}").is_file() for name in REPORT_FILES[:3]):
            names |= {f"{prefix}{name}" for name in REPORT_FILES[:4]}
    return {name for name in names if (folder / name).exists()}


def written_files(folder: Path) -> set[str]:
    """What a manifest of `folder` lists, or would."""
    return recorded_files(folder) if (folder / MANIFEST).exists() else _unrecorded_files(folder)


def own_files(folder: Path) -> set[str]:
    """Paths inside `folder`. A checkpoint counts as one."""
    names = written_files(folder) | {checkpoint.name for checkpoint in checkpoints_in(folder)}
    if holds_own_model(folder):
        names |= model_files(folder)
    if is_whole(folder):
        names.add(STATE_NAME)
    if is_generated_card(folder / CARD_NAME):
        names.add(CARD_NAME)
    if recipe := own_recipe(folder):
        names.add(recipe.name)
    return names


def is_format_1(checkpoint: Path | None) -> bool:
    """Whether the first release wrote it. Its run goes on by that release's rules."""
    return checkpoint is not None and not (checkpoint / TRAINED_ON_NAME).exists()
