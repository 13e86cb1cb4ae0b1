"""The table of model families, and its registration with transformers' Auto classes and pipelines."""

from dataclasses import dataclass

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForMaskedImageModeling,
    AutoModelForSemanticSegmentation,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES
from transformers.pipelines import PIPELINE_REGISTRY

from .base_config import VisionConfig
from .base_model import VisionPreTrainedModel
from .base_processor import VisionImageProcessor
from .igpt import IGPTModel
from .igpt_config import IGPTConfig
from .igpt_heads import IGPTForCausalImageModeling, IGPTForImageClassification, IGPTForMaskedImageModeling
from .igpt_pipeline import ImageCompletionPipeline
from .igpt_processor import IGPTImageProcessor
from .vit import PatchViTModel
from .vit_classification import PatchViTForImageClassification
from .vit_config import PatchViTConfig
from .vit_processor import PatchViTImageProcessor
from .vit_segmentation import PatchViTForSemanticSegmentation


@dataclass(frozen=True)
class Family:
    name: str
    config_class: type[VisionConfig]
    processor_class: type[VisionImageProcessor]
    models: dict[type, type[VisionPreTrainedModel]]  # by Auto class


FAMILIES = (
    Family(
        "ViT",
        PatchViTConfig,
        PatchViTImageProcessor,
        {
            AutoModel: PatchViTModel,
            AutoModelForImageClassification: PatchViTForImageClassification,
            AutoModelForSemanticSegmentation: PatchViTForSemanticSegmentation,
        },
    ),
    Family(
        "iGPT",
        IGPTConfig,
        IGPTImageProcessor,
        {
            AutoModel: IGPTModel,
            AutoModelForCausalLM: IGPTForCausalImageModeling,  # transformers has no Auto class for causal images
            AutoModelForMaskedImageModeling: IGPTForMaskedImageModeling,
            AutoModelForImageClassification: IGPTForImageClassification,
        },
    ),
)


def register_auto_classes() -> None:
    for family in FAMILIES:
        AutoConfig.register(family.config_class.model_type, family.config_class)
        # One class answers for both back ends; naming only one would log a fallback warning.
        backends = dict.fromkeys(("torchvision", "pil"), family.processor_class)
        AutoImageProcessor.register(family.config_class, image_processor_classes=backends)
        for auto_class, model_class in family.models.items():
            auto_class.register(family.config_class, model_class)  # type: ignore[attr-defined]
        # The segmentation pipeline calls a class unsupported unless its name is in this table.
        if segmenter := family.models.get(AutoModelForSemanticSegmentation):
            MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES[family.config_class.model_type] = segmenter.__name__
    generators = IGPTForCausalImageModeling, IGPTForMaskedImageModeling
    PIPELINE_REGISTRY.register_pipeline("image-completion", ImageCompletionPipeline, generators, type="image")
