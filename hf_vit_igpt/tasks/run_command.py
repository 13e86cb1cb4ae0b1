"""The command that repeats a run, in a form that is fit to publish."""

import os
import shlex
from enum import Enum
from pathlib import Path
from typing import Any

from ..data.loading import is_hub_id
from ..training.processes import num_launched
from .opening import preset_family

# They change no weight, and may name an account, a secret or a place.
_PRIVATE = ("hub_", "push_to_hub", "report_to", "run_name", "project", "trackio_", "resume_from_checkpoint")


def _words(name: str, value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, dict) or (isinstance(value, os.PathLike | str) and Path(value).is_file()):
        return [f"--{name}", name.upper()]
    return [f"--{name}", *(str(each.value if isinstance(each, Enum) else each) for each in values)]


def public_command(task: str, model: Any, data: Any, options: dict[str, Any]) -> str:
    """Local paths become the words MODEL and DATA."""
    program = "hf-vit-igpt" if num_launched() == 1 else f"torchrun --nproc_per_node {num_launched()} -m hf_vit_igpt"
    flags = [
        ["--model", str(model) if is_hub_id(model) or preset_family(model) else "MODEL"],
        ["--data", data if is_hub_id(data) or (isinstance(data, str) and data == "digits") else "DATA"],
        *(
            _words(name, value)
            for name, value in options.items()
            if value is not None and not name.startswith(_PRIVATE)
        ),
        ["--output_dir", "run"],
    ]
    return " \\\n    ".join([f"{program} train {task}", *map(shlex.join, flags)])
