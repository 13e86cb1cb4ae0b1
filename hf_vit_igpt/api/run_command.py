"""The command that repeats a run, in a form that is fit to publish."""

import os
import shlex
from enum import Enum
from typing import Any

from ..data.loading import Source
from ..hub.loading import preset_family
from ..models.auto import SOURCE_FIELDS
from ..models.remote_code import is_hub_id
from ..training.processes import num_processes_launched

# They change no weight, and may name an account, a secret or a place.
_GLOBS = ("include", "exclude")
_PRIVATE = ("hub_", "push_to_hub", "report_to", "run_name", "project", "trackio_", "resume_from_checkpoint")


def _is_public(name: str) -> bool:
    return is_hub_id(name.partition("@")[0]) and not os.path.exists(name)


def _is_local(name: str, value: Any) -> bool:
    if not isinstance(value, str | os.PathLike):
        return False
    if name in (*SOURCE_FIELDS, "teacher", "unlabelled_data"):
        return not _is_public(os.fspath(value))
    # A bare word that happens to name a folder is no path. Unlike Path, these take text of any length.
    return os.path.isfile(value) or (os.sep in str(value) and os.path.exists(os.path.expanduser(value)))


def flag_words(name: str, value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [f"--{name}", *(str(each.value if isinstance(each, Enum) else each) for each in values)]


def _words(name: str, value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    is_private = _is_local(name, value) or (name in _GLOBS and any(str(each).startswith(os.sep) for each in values))
    return [f"--{name}", name.upper()] if isinstance(value, dict) or is_private else flag_words(name, value)


def public_command(task: str, model: str | None, data: Source, options: dict[str, Any]) -> str:
    """Local paths become the words MODEL and DATA."""
    program = (
        "hf-vit-igpt"
        if num_processes_launched() == 1
        else f"torchrun --nproc_per_node {num_processes_launched()} -m hf_vit_igpt"
    )
    flags = [
        ["--model", model if model and (_is_public(model) or preset_family(model)) else "MODEL"],
        ["--data", str(data) if is_hub_id(data) or (isinstance(data, str) and data == "digits") else "DATA"],
        *(
            _words(name, value)
            for name, value in options.items()
            if value is not None and not name.startswith(_PRIVATE)
        ),
        ["--output_dir", "run"],
    ]
    return " \\\n    ".join([f"{program} train {task}", *map(shlex.join, flags)])
