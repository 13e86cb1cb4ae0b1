"""A training run's output folder: what may be written there, and what a resumed run goes on from."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import yaml

from ..training.checkpoints import checkpoints_in, is_whole, newest_whole_checkpoint
from ..training.lora import is_adapter
from ..training.model_card import remove_card

logger = logging.getLogger(__name__)

_RECIPE_HEADING = "# The settings of this run, written by hf-vit-igpt."
_SECRET_OPTIONS = ("hub_token",)
_MODEL_FILES = ("config.json", "model.safetensors", "adapter_model.safetensors", "model.onnx")


def check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; output_dir must be a folder")
    if not overwrite and (any((folder / name).exists() for name in _MODEL_FILES) or newest_whole_checkpoint(folder)):
        raise FileExistsError(f"{folder} already holds a model; choose another folder, or pass --overwrite_output_dir")


def check_not_source(folder: Path, source: Any, needs_source: bool) -> None:
    """Overwriting removes checkpoints at once, and the model at the end; an adapter needs its base for good."""
    source, folder = Path(source).resolve(), folder.resolve()
    if source in checkpoints_in(folder) or (needs_source and source == folder):
        raise ValueError(f"this run would replace {source}, which it starts from; choose another output_dir")


def clear_earlier_run(folder: Path) -> None:
    """What describes or continues the model that is being replaced."""
    # Old checkpoints would be resumed from, or would push the new run's out of `save_total_limit`.
    for stale in (*checkpoints_in(folder), *filter(is_adapter, [folder / "adapter"])):
        shutil.rmtree(stale)
    remove_card(folder)
    if _is_our_recipe(recipe := _recipe_path(folder)):
        for file in (*folder.glob("samples/step-*.png"), folder / "results.json", recipe):
            file.unlink(missing_ok=True)


def _is_our_recipe(file: Path) -> bool:
    return file.is_file() and file.read_bytes().startswith(_RECIPE_HEADING.encode())


def _recipe_path(folder: Path) -> Path:
    usual = folder / "recipe.yaml"
    return usual if not usual.exists() or _is_our_recipe(usual) else folder / "recipe.used.yaml"


def checkpoint_to_resume(folder: Path, requested: Any) -> Path | None:
    if str(requested).lower() in ("none", "false"):
        return None
    if str(requested).lower() not in ("true", "latest"):
        if not is_whole(Path(requested)):
            raise FileNotFoundError(f"there is no checkpoint to resume in {requested}")
        return Path(requested)
    if (newest := newest_whole_checkpoint(folder)) is None:
        if not _is_our_recipe(_recipe_path(folder)) or (folder / "config.json").exists():
            raise FileNotFoundError(f"there is no checkpoint to resume in {folder}")
        logger.warning(f"The run in {folder} stopped before its first checkpoint, so it starts again.")
    return newest


def save_recipe(folder: Path, options: dict[str, Any]) -> None:
    """The settings that the run used, in the form that `--config` reads."""
    kept = {name: value for name, value in options.items() if name not in _SECRET_OPTIONS and value is not None}
    plain = json.loads(json.dumps(kept, default=str))
    text = yaml.safe_dump(plain, allow_unicode=True, sort_keys=False)
    _recipe_path(folder).write_text(f"{_RECIPE_HEADING}\n{text}", encoding="utf-8")
