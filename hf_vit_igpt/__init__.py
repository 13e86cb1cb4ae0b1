"""Vision transformers that are native to Hugging Face. Importing the package registers its Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .models.auto import register_auto_classes
from .models.cvt import StagedCvTForImageClassification, StagedCvTModel
from .models.cvt_config import StagedCvTConfig
from .models.detr import QueryDETRForObjectDetection, QueryDETRModel
from .models.detr_config import QueryDETRConfig
from .models.detr_processor import QueryDETRImageProcessor
from .models.igpt import IGPTModel
from .models.igpt_config import IGPTConfig
from .models.igpt_heads import IGPTForCausalImageModeling, IGPTForImageClassification, IGPTForMaskedImageModeling
from .models.igpt_processor import IGPTImageProcessor
from .models.ipt import IPTForImageRestoration, IPTModel
from .models.ipt_config import IPTConfig
from .models.ipt_processor import IPTImageProcessor
from .models.tnt import TNTForImageClassification, TNTModel
from .models.tnt_config import TNTConfig
from .models.transgan import TransGANModel
from .models.transgan_config import TransGANConfig
from .models.transgan_processor import TransGANImageProcessor
from .models.transreid import TransReIDForReidentification, TransReIDModel
from .models.transreid_config import TransReIDConfig
from .models.vit import PatchViTModel
from .models.vit_classification import PatchViTForImageClassification
from .models.vit_config import PatchViTConfig
from .models.vit_processor import PatchViTImageProcessor
from .models.vit_segmentation import PatchViTForSemanticSegmentation

if TYPE_CHECKING:
    from .data.loading import load_images
    from .speed.optimizing import optimize
    from .training.arguments import VisionTrainingArguments
    from .training.trainer import VisionTrainer

__version__ = "0.1.0"

__all__ = [
    "IGPTConfig",
    "IGPTForCausalImageModeling",
    "IGPTForImageClassification",
    "IGPTForMaskedImageModeling",
    "IGPTImageProcessor",
    "IGPTModel",
    "IPTConfig",
    "IPTForImageRestoration",
    "IPTImageProcessor",
    "IPTModel",
    "PatchViTConfig",
    "PatchViTForImageClassification",
    "PatchViTForSemanticSegmentation",
    "PatchViTImageProcessor",
    "PatchViTModel",
    "QueryDETRConfig",
    "QueryDETRForObjectDetection",
    "QueryDETRImageProcessor",
    "QueryDETRModel",
    "StagedCvTConfig",
    "StagedCvTForImageClassification",
    "StagedCvTModel",
    "TNTConfig",
    "TNTForImageClassification",
    "TNTModel",
    "TransGANConfig",
    "TransGANImageProcessor",
    "TransGANModel",
    "TransReIDConfig",
    "TransReIDForReidentification",
    "TransReIDModel",
    "VisionTrainer",
    "VisionTrainingArguments",
    "load_images",
    "optimize",
]

# The training stack takes seconds to import, so it loads on first use.
# VisionTrainer comes through `tasks`, whose import tells the trainer which tasks exist.
_LAZY_NAMES = {
    "VisionTrainer": ".tasks",
    "VisionTrainingArguments": ".training.arguments",
    "load_images": ".data.loading",
    "optimize": ".speed.optimizing",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_NAMES[name], __name__), name)


register_auto_classes()
