"""The config of the anomaly detector."""

from typing import Any

from torch import Tensor

from .vit_config import PatchViTConfig, ViTLayersConfig
from .vit_sources import SOURCES, translate_config

BANK_SIZE = 8192
NUM_NEIGHBORS = 8


class PatchBankConfig(PatchViTConfig):
    """A ViT, and a memory bank that holds `bank_size` patch tokens of good images."""

    _auto_class = "AutoConfig"
    model_type = "patch_bank"
    foreign_types = (PatchViTConfig.model_type, *SOURCES)

    bank_size: int = BANK_SIZE
    num_neighbors: int = NUM_NEIGHBORS  # in the bank, whose mean distance is a patch's score
    top_fraction: float = 0.01  # of an image's patches, whose mean is its score

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_at_least(1, "bank_size", "num_neighbors")
        self._require_fraction("top_fraction")
        super().__post_init__(**kwargs)

    def resize_to_patches(self, image: Tensor) -> Tensor:
        return image  # the model does this itself, so that it does so without this package too

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .patch_bank import PatchBankForAnomalyDetection

        return (PatchBankForAnomalyDetection,)

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        """The embeddings and the blocks of any ViT, without its head or its classes."""
        vit = foreign if foreign["model_type"] == PatchViTConfig.model_type else translate_config(foreign)
        fields = {field.name: vit[field.name] for field in ViTLayersConfig.own_fields() if field.name in vit}
        pooling = "cls" if fields.get("class_token", True) else "mean"
        return fields | {"pooling": pooling, "id2label": None, "problem_type": None}
