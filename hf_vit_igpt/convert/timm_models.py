"""Recognising a model that timm saved, and converting it by its family."""

from pathlib import Path

from transformers import PreTrainedConfig

from ..models.base_model import VisionPreTrainedModel
from ..models.errors import as_input_error
from ..models.remote_code import is_hub_id
from ..models.vit_processor import PatchViTImageProcessor
from .timm_files import TimmFiles
from .timm_tnt import from_timm_tnt
from .timm_vit import from_timm_vit


def is_timm_model(source: str) -> bool:
    source = _remove_hub_prefix(source)
    if not Path(source, "config.json").is_file() and not is_hub_id(source):
        return False
    with as_input_error(f"cannot load {source}", OSError):
        config, _ = PreTrainedConfig.get_config_dict(source)
    return "architecture" in config  # transformers writes `architectures`


def from_timm(source: str) -> tuple[VisionPreTrainedModel, PatchViTImageProcessor]:
    saved = TimmFiles(_remove_hub_prefix(source))
    model = from_timm_tnt(saved) if saved.architecture.startswith("tnt_") else from_timm_vit(saved)
    return model, PatchViTImageProcessor(**saved.processor_options(), num_channels=model.config.num_channels)


def _remove_hub_prefix(source: str) -> str:
    """timm writes a Hub id with one of these before it."""
    return source.removeprefix("hf-hub:").removeprefix("hf_hub:")
