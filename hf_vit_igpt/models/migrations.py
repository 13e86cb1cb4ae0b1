"""Reading what earlier releases saved. No other module of `models` knows of an older format.

Format 2 added config and processor fields whose defaults mean what format 1 meant, so the two migrate alike.
Format 3 moved the out-of-distribution detector into the weights file, and took private data out of the config.
"""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError
from .remote_code import LOCAL_PATH, is_local_path

FORMAT_VERSION = 3


@dataclass
class Migrated:
    settings: dict[str, Any]  # in the newest format, and fit to be published
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that the weights file lacks, by their state dict key
    local_paths: dict[str, str] = field(default_factory=dict)  # that LOCAL_PATH replaced, by their field


def is_outdated(saved: dict[str, Any]) -> bool:
    """Whether an earlier release wrote this config.json or preprocessor_config.json."""
    return saved.get("format_version", FORMAT_VERSION) < FORMAT_VERSION


def migrate(saved: dict[str, Any]) -> Migrated:
    """Bring the contents of a config.json or a preprocessor_config.json to the newest format.

    Another library's settings have no format version, and pass unchanged. A later format is refused.
    """
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(f"this model has format version {version}: upgrade hf-vit-igpt to load it")
    migrated = Migrated(settings=dict(saved))
    if is_outdated(saved):
        _move_ood_detector_to_tensors(migrated)
        _hide_local_paths(migrated)
        _remove_identity_names(migrated.settings)
        migrated.settings.pop("needs_split_record", None)  # a fact about the run, which its own files now hold
        migrated.settings["format_version"] = FORMAT_VERSION
    return migrated


def _move_ood_detector_to_tensors(migrated: Migrated) -> None:
    """The config held the detector as `familiarity`, with its directions as base64 of float16."""
    detector = migrated.settings.pop("familiarity", None)
    if not detector:
        return
    values = np.frombuffer(base64.b64decode(detector["directions"]), "<f2").astype(np.float32)
    migrated.settings["num_ood_directions"] = detector["num_directions"]
    migrated.tensors["ood_detector.directions"] = torch.from_numpy(values).view(detector["num_directions"], -1)
    migrated.tensors["ood_detector.threshold"] = torch.tensor(detector["threshold"])


def _hide_local_paths(migrated: Migrated) -> None:
    """The first configs of format 1 named another model's local folder by its path."""
    for name in ("resnet_weights", "feature_model"):
        source = migrated.settings.get(name)
        if is_local_path(source):
            migrated.local_paths[name] = str(source)
            migrated.settings[name] = LOCAL_PATH


def _remove_identity_names(settings: dict[str, Any]) -> None:
    """A re-identification model's labels were the names of the training folders, which often name people."""
    if settings.get("model_type") != "trans_reid" or not settings.get("id2label"):
        return
    names = [f"LABEL_{index}" for index in range(len(settings["id2label"]))]
    settings["id2label"] = dict(enumerate(names))
    settings["label2id"] = {name: index for index, name in enumerate(names)}
