"""A training run's output folder: what may be written there, and what a resumed run goes on from."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from ..training.model_card import PICTURES

_SECRET_OPTIONS = ("hub_token",)


def _checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; output_dir must be a folder")
    if not overwrite and ((folder / "config.json").exists() or _checkpoints(folder)):
        raise FileExistsError(f"{folder} already holds a model; choose another folder, or pass --overwrite_output_dir")


def clear_earlier_run(folder: Path) -> None:
    """Old checkpoints would be resumed from, or would push the new run's out of `save_total_limit`."""
    for checkpoint in _checkpoints(folder):
        shutil.rmtree(checkpoint)
    if (folder / "recipe.yaml").exists():  # the new card would show these as its own
        for picture in (*folder.glob("samples/step-*.png"), *(folder / name for name in PICTURES)):
            picture.unlink(missing_ok=True)


def checkpoint_to_resume(folder: Path, requested: Any) -> Path | None:
    if str(requested).lower() in ("none", "false"):
        return None
    newest = str(requested).lower() in ("true", "latest")
    # Trainer writes its state last, so a checkpoint without one was cut short.
    whole = [path for path in (_checkpoints(folder) if newest else [Path(requested)]) if _has_state(path)]
    if not whole:
        raise FileNotFoundError(f"there is no checkpoint to resume in {folder if newest else requested}")
    return whole[-1]


def _has_state(checkpoint: Path) -> bool:
    try:
        return "global_step" in json.loads((checkpoint / "trainer_state.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False


def save_recipe(folder: Path, options: dict[str, Any]) -> None:
    """The settings that the run used, in the form that `--config` reads."""
    kept = {name: value for name, value in options.items() if name not in _SECRET_OPTIONS and value is not None}
    plain = json.loads(json.dumps(kept, default=str))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(plain, allow_unicode=True, sort_keys=False), encoding="utf-8")
