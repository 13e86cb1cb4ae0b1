"""The table of model families, and its registration with transformers' Auto classes and pipelines."""

from dataclasses import dataclass

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForImageToImage,
    AutoModelForMaskedImageModeling,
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
from .cvt import StagedCvTForImageClassification, StagedCvTModel
from .cvt_config import StagedCvTConfig
from .detr import QueryDETRForObjectDetection, QueryDETRModel
from .detr_config import QueryDETRConfig
from .detr_processor import QueryDETRImageProcessor
from .igpt import IGPTModel
from .igpt_config import IGPTConfig
from .igpt_heads import IGPTForCausalImageModeling, IGPTForImageClassification, IGPTForMaskedImageModeling
from .igpt_pipeline import ImageCompletionPipeline
from .igpt_processor import IGPTImageProcessor
from .ipt import IPTForImageRestoration, IPTModel
from .ipt_config import IPTConfig
from .ipt_processor import IPTImageProcessor
from .tnt import TNTForImageClassification, TNTModel
from .tnt_config import TNTConfig
from .transgan import TransGANModel
from .transgan_config import TransGANConfig
from .transgan_processor import TransGANImageProcessor
from .transreid import TransReIDForReidentification, TransReIDModel
from .transreid_config import TransReIDConfig
from .vit import PatchViTModel
from .vit_classification import PatchViTForImageClassification
from .vit_config import PatchViTConfig
from .vit_masked import PatchViTForMaskedImageModeling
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
            AutoModelForMaskedImageModeling: PatchViTForMaskedImageModeling,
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
    Family(
        "CvT",
        StagedCvTConfig,
        PatchViTImageProcessor,
        {AutoModel: StagedCvTModel, AutoModelForImageClassification: StagedCvTForImageClassification},
    ),
    Family(
        "TNT",
        TNTConfig,
        PatchViTImageProcessor,
        {AutoModel: TNTModel, AutoModelForImageClassification: TNTForImageClassification},
    ),
    Family(
        "DETR",
        QueryDETRConfig,
        QueryDETRImageProcessor,
        {AutoModel: QueryDETRModel, AutoModelForObjectDetection: QueryDETRForObjectDetection},
    ),
    Family(
        "IPT", IPTConfig, IPTImageProcessor, {AutoModel: IPTModel, AutoModelForImageToImage: IPTForImageRestoration}
    ),
    Family(
        "TransReID",
        TransReIDConfig,
        PatchViTImageProcessor,
        {AutoModel: TransReIDModel, AutoModelForImageClassification: TransReIDForReidentification},
    ),
    Family("TransGAN", TransGANConfig, TransGANImageProcessor, {AutoModel: TransGANModel}),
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
        # One class answers for both back ends; naming only one would log a fallback warning.
        backends = dict.fromkeys(("torchvision", "pil"), family.processor_class)
        AutoImageProcessor.register(family.config_class, image_processor_classes=backends)
        for auto_class, model_class in family.models.items():
            auto_class.register(family.config_class, model_class)  # type: ignore[attr-defined]
            if auto_class in _NAME_TABLES:
                _NAME_TABLES[auto_class][family.config_class.model_type] = model_class.__name__
    for pipeline in _PIPELINES:  # they read no video, but look for a video processor, and ask whether to run its code
        pipeline._load_video_processor = False
    generators = IGPTForCausalImageModeling, IGPTForMaskedImageModeling
    PIPELINE_REGISTRY.register_pipeline("image-completion", ImageCompletionPipeline, generators, type="image")
