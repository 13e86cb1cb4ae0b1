"""The `config.json` and weights that timm saves, whatever the architecture."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from ..models.base_config import height_and_width
from ..models.errors import InputError, as_input_error
from .state_dicts import StateDict, read_state_dict

_COMMON_ARGUMENTS = (
    r"img_size|patch_size|in_chans|num_classes|global_pool|embed_dim|depth|mlp_ratio|qkv_bias|\w*drop\w*_rate"
)


class TimmFiles:
    """A model that timm saved, in a folder or on the Hub."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._saved, _ = PreTrainedConfig.get_config_dict(source)
        self.architecture: str = self._saved["architecture"]
        self.arguments: dict[str, Any] = self._saved.get("model_args", {})
        self._preprocessing = self._saved.get("pretrained_cfg", self._saved)

    def check_arguments(self, family: str, understood: str, harmless_values: Mapping[str, Any]) -> None:
        """Refuse a constructor argument that `family` cannot represent.

        Each must match the regular expression `understood`, have its value in `harmless_values`, or else be off.
        """
        for name, value in self.arguments.items():
            if re.fullmatch(f"{_COMMON_ARGUMENTS}|{understood}", name):
                continue
            is_harmless = value == harmless_values[name] if name in harmless_values else not value
            if not is_harmless:
                raise InputError(f"{self.source} was built with {name}={value}, which {family} cannot represent")

    def pooling(self, *extra_poolings: str) -> str:
        """Our name for the model's pooling. `extra_poolings` are those that the family has under timm's own names."""
        our_names = {"token": "cls", "avg": "mean"} | {name: name for name in extra_poolings}
        pooling = self.arguments.get("global_pool") or self._saved.get("global_pool") or "token"
        if pooling not in our_names:
            known = ", ".join(our_names)
            raise InputError(f"{self.source} pools by {pooling!r}; only timm's {known} can be represented")
        return our_names[pooling]

    def image_size(self) -> list[int]:
        size = self.arguments.get("img_size") or self._preprocessing["input_size"][1:]
        return list(height_and_width(size))

    def load_tensors(self) -> StateDict:
        with as_input_error(f"cannot load {self.source}", OSError):
            file = cached_file(self.source, "model.safetensors", _raise_exceptions_for_missing_entries=False)
            if file is None:
                file = cached_file(self.source, "pytorch_model.bin")
            return read_state_dict(Path(file))

    def class_names(self) -> list[str] | None:
        names = self._saved.get("label_names") or self._saved.get("labels")
        if isinstance(names, dict):
            return [names.get(str(index), str(index)) for index in range(self._saved["num_classes"])]
        return names

    def processor_options(self) -> dict[str, Any]:
        settings = self._preprocessing
        height, width = settings["input_size"][1:]
        resize_size = [math.floor(side / settings.get("crop_pct", 0.875)) for side in (height, width)]
        crop_mode = settings.get("crop_mode", "center")
        if crop_mode == "border" or (crop_mode == "center" and height != width):
            raise InputError(
                f"{self.source} uses crop_mode={crop_mode} at {height}x{width}, which the processor cannot repeat"
            )
        return {
            "size": resize_size if crop_mode == "squash" else {"shortest_edge": resize_size[0]},
            "resample": Resampling[settings.get("interpolation", "bicubic").upper()],
            "do_center_crop": True,
            "crop_size": (height, width),
            "round_crop": True,
            "image_mean": settings["mean"],
            "image_std": settings["std"],
        }
