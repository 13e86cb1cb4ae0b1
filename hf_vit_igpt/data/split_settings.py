"""How a validation split is held out, for those who load the data first and split it later."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .loading import load_images

SPLIT_OPTIONS = ("validation_fraction", "validation_share", "split_seed")


class SplitSettings(NamedTuple):
    """The arguments of `with_validation`."""

    fraction: float
    seed: int
    holds_out_classes: bool


def split_settings(options: Mapping[str, Any]) -> SplitSettings:
    """`options` are arguments of `load_images`."""
    values = {**(load_images.__kwdefaults__ or {}), **options}
    fraction = values["validation_fraction"]
    if fraction is None:
        fraction = values["validation_share"]
    return SplitSettings(fraction, values["split_seed"], values["hold_out_classes"])
