"""Vision transformers that are native to Hugging Face. Importing the package registers its Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import preloading, threads  # noqa: F401  (first, as they load PyTorch)
from .models.auto import register_auto_classes
from .models.cvt import StagedCvTForImageClassification, StagedCvTModel
from .models.cvt_config import StagedCvTConfig
from .models.detr import QueryDETRForObjectDetection, QueryDETRModel
from .models.detr_config import QueryDETRConfig
from .models.detr_processor import QueryDETRImageProcessor
from .models.errors import InputError
from .models.igpt import IGPTModel
from .models.igpt_config import IGPTConfig
from .models.igpt_heads import IGPTForCausalImageModeling, IGPTForImageClassification, IGPTForMaskedImageModeling
from .models.igpt_processor import IGPTImageProcessor
from .models.ipt import IPTForImageRestoration, IPTModel
from .models.ipt_config import IPTConfig
from .models.ipt_processor import IPTImageProcessor
from .models.patch_bank import PatchBankForAnomalyDetection
from .models.patch_bank_config import PatchBankConfig
from .models.remote_code import CarriesCode
from .models.tnt import TNTForImageClassification, TNTModel
from .models.tnt_config import TNTConfig
from .models.transgan import TransGANModel
from .models.transgan_config import TransGANConfig
from .models.transgan_processor import TransGANImageProcessor
from .models.transreid import TransReIDForReidentification, TransReIDModel
from .models.transreid_config import TransReIDConfig
from .models.vit import PatchViTModel
from .models.vit_backbone import PatchViTBackbone
from .models.vit_classification import PatchViTForImageClassification
from .models.vit_config import PatchViTConfig
from .models.vit_detection import PatchViTForObjectDetection
from .models.vit_masked import PatchViTForMaskedImageModeling
from .models.vit_processor import PatchViTImageProcessor
from .models.vit_segmentation import PatchViTForSemanticSegmentation

if TYPE_CHECKING:
    from .api.evaluate import evaluate
    from .api.explain import explain
    from .api.export import export
    from .api.inspect_data import inspect_data
    from .api.optimize import optimize
    from .api.predictor import Predictor
    from .api.probe import probe
    from .api.push import push
    from .api.sample import sample
    from .api.train import train
    from .data.loading import load_images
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
    "InputError",
    "PatchBankConfig",
    "PatchBankForAnomalyDetection",
    "PatchViTBackbone",
    "PatchViTConfig",
    "PatchViTForImageClassification",
    "PatchViTForMaskedImageModeling",
    "PatchViTForObjectDetection",
    "PatchViTForSemanticSegmentation",
    "PatchViTImageProcessor",
    "PatchViTModel",
    "Predictor",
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
    "evaluate",
    "explain",
    "export",
    "inspect_data",
    "load_images",
    "optimize",
    "probe",
    "push",
    "sample",
    "train",
]

# The training stack takes seconds to import, so it loads on first use.
_LAZY_NAMES = {
    "Predictor": ".api.predictor",
    "VisionTrainer": ".training.trainer",
    "VisionTrainingArguments": ".training.arguments",
    "load_images": ".data.loading",
    "optimize": ".api.optimize",
    "evaluate": ".api.evaluate",
    "explain": ".api.explain",
    "export": ".api.export",
    "inspect_data": ".api.inspect_data",
    "probe": ".api.probe",
    "push": ".api.push",
    "sample": ".api.sample",
    "train": ".api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_NAMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _prepare_upload(*arguments: Any) -> None:
    import_module(".tasks.cards", __name__).prepare_upload(*arguments)


threads.limit_to_cpu_quota()
register_auto_classes()
CarriesCode._prepare_upload = _prepare_upload
