"""The table of model families, and its registration with transformers' Auto classes and pipelines."""

from dataclasses import dataclass

import transformers
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForObjectDetection,
    AutoModelForSemanticSegmentation,
)
from transformers.models.auto import modeling_auto
from transformers.pipelines import (
    PIPELINE_REGISTRY,
    ImageClassificationPipeline,
    ImageFeatureExtractionPipeline,
    ImageSegmentationPipeline,
    ObjectDetectionPipeline,
)

from .base_config import VisionConfig
from .base_model import VisionPreTrainedModel
from .base_processor import VisionImageProcessor
from .cvt_config import StagedCvTConfig
from .detr_config import QueryDETRConfig
from .detr_processor import QueryDETRImageProcessor
from .igpt_config import IGPTConfig
from .igpt_heads import IGPTForCausalImageModeling, IGPTForMaskedImageModeling
from .igpt_pipeline import ImageCompletionPipeline
from .igpt_processor import IGPTImageProcessor
from .ipt_config import IPTConfig
from .ipt_processor import IPTImageProcessor
from .patch_bank_config import PatchBankConfig
from .tnt_config import TNTConfig
from .transgan_config import TransGANConfig
from .transgan_processor import TransGANImageProcessor
from .transreid_config import TransReIDConfig
from .vit_config import PatchViTConfig
from .vit_processor import PatchViTImageProcessor


@dataclass(frozen=True)
class Family:
    name: str
    config_class: type[VisionConfig]
    processor_class: type[VisionImageProcessor]

    @property
    def models(self) -> dict[type, type[VisionPreTrainedModel]]:
        """The classes that the tasks use, by their Auto class. An `AutoBackbone` serves only stock models."""
        models = [model for model in self.config_class.model_classes() if model._auto_class != "AutoBackbone"]
        return {getattr(transformers, model._auto_class): model for model in models}


FAMILIES = (
    Family(name="ViT", config_class=PatchViTConfig, processor_class=PatchViTImageProcessor),
    Family(name="iGPT", config_class=IGPTConfig, processor_class=IGPTImageProcessor),
    Family(name="CvT", config_class=StagedCvTConfig, processor_class=PatchViTImageProcessor),
    Family(name="TNT", config_class=TNTConfig, processor_class=PatchViTImageProcessor),
    Family(name="DETR", config_class=QueryDETRConfig, processor_class=QueryDETRImageProcessor),
    Family(name="IPT", config_class=IPTConfig, processor_class=IPTImageProcessor),
    Family(name="TransReID", config_class=TransReIDConfig, processor_class=PatchViTImageProcessor),
    Family(name="TransGAN", config_class=TransGANConfig, processor_class=TransGANImageProcessor),
    Family(name="PatchBank", config_class=PatchBankConfig, processor_class=PatchViTImageProcessor),
)
SOURCE_FIELDS = tuple(name for family in FAMILIES for name in family.config_class.source_fields)

# These pipelines call a class unsupported unless its name is in their table.
_NAME_TABLES: dict[type, dict[str, str]] = {
    AutoModelForSemanticSegmentation: modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    AutoModelForObjectDetection: modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
}

_PIPELINES = (
    ImageClassificationPipeline,
    ImageFeatureExtractionPipeline,
    ImageSegmentationPipeline,
    ObjectDetectionPipeline,
)


def register_auto_classes() -> None:
    for family in FAMILIES:
        AutoConfig.register(family.config_class.model_type, family.config_class)
        # One class answers for both backends; naming only one would log a fallback warning.
        backends = dict.fromkeys(("torchvision", "pil"), family.processor_class)
        AutoImageProcessor.register(family.config_class, image_processor_classes=backends)
        for model_class in family.config_class.model_classes():
            auto_class = getattr(transformers, model_class._auto_class)
            auto_class.register(family.config_class, model_class)
            if auto_class in _NAME_TABLES:
                _NAME_TABLES[auto_class][family.config_class.model_type] = model_class.__name__
    # These pipelines read no video, but would look for a video processor, and ask whether to run its code.
    for pipeline in _PIPELINES:
        pipeline._load_video_processor = False
    generators = IGPTForCausalImageModeling, IGPTForMaskedImageModeling
    PIPELINE_REGISTRY.register_pipeline("image-completion", ImageCompletionPipeline, generators, type="image")
