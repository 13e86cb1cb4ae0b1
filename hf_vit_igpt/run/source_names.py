"""How a run names the models and the datasets that it was given, in its recipe and on its card."""

import os
from pathlib import Path

# What the recipe has in the place of a teacher or a dataset that was given as an object.
IN_MEMORY = "IN_MEMORY"


def name_of(source: object) -> str | None:
    """The path or the Hub id of a model or a dataset. One in memory has none."""
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.fspath(source)
    path = Path(name)
    is_owner_and_name = len(path.parts) == 2 and not path.is_absolute() and not name.startswith((".", "~"))
    if is_owner_and_name and os.path.exists(name):
        return f"./{name}"  # or it would pass for a Hub id once the folder is gone
    return name


def recorded_name(source: object) -> str | None:
    """How the recipe records a teacher or its unlabelled data."""
    if source is None:
        return None
    return name_of(source) or IN_MEMORY


def is_same_source(first: str, second: str) -> bool:
    return Path(first).resolve() == Path(second).resolve()


def is_checkpoint_of_run(model: object, checkpoint: Path) -> bool:
    """Whether `model` names a checkpoint of the run that `checkpoint` belongs to."""
    name = name_of(model)
    if name is None or not Path(name).name.startswith("checkpoint-"):
        return False
    return Path(name).resolve().parent == checkpoint.resolve().parent
