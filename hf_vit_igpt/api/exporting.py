"""`export`: another library's model as one of ours, or ours for another library."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..convert.timm_files import TimmFiles
from ..convert.timm_tnt import from_timm_tnt
from ..convert.timm_vit import from_timm_vit
from ..convert.to_onnx import to_onnx
from ..convert.to_stock import to_stock
from ..convert.torchvision_vit import from_torchvision
from ..hub.loading import is_adapter, load_processor, saved_class
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, as_input_error
from ..models.remote_code import is_hub_id
from ..models.vit_processor import PatchViTImageProcessor
from ..outputs.folders import OutputFolder
from ..outputs.ownership import DESCRIPTION, MODEL
from ..tasks.task import Model
from ..training.lora import merge_adapter
from .loading import ModelSource, load_model, saved_somewhere
from .process_state import leaving_no_trace


def _to_native(model: Model, processor: VisionImageProcessor, folder: Path) -> dict[str, Any]:
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"class": type(model).__name__, "num_parameters": model.num_parameters()}


_WRITERS = {"native": _to_native, "transformers": to_stock, "onnx": to_onnx}


def _is_timm(source: str) -> bool:
    findable = Path(source, "config.json").is_file() or is_hub_id(source)
    with as_input_error(f"cannot load {source}", OSError):
        return findable and "architecture" in PreTrainedConfig.get_config_dict(source)[0]


def _from_timm(saved: TimmFiles) -> tuple[Model, VisionImageProcessor]:
    model = from_timm_tnt(saved) if saved.architecture.startswith("tnt_") else from_timm_vit(saved)
    return model, PatchViTImageProcessor(**saved.processor_options(), num_channels=model.config.num_channels)


def _read(source: str, num_attention_heads: int | None) -> tuple[Model, VisionImageProcessor]:
    if Path(source).is_file():
        return from_torchvision(Path(source), num_attention_heads)
    if num_attention_heads is not None:
        raise InputError("num_attention_heads is for torchvision files; other sources record theirs")
    if is_adapter(source):
        family, model_class = saved_class(source)
        return merge_adapter(model_class, source), load_processor(family, source)
    if _is_timm(name := source.removeprefix("hf-hub:").removeprefix("hf_hub:")):
        return _from_timm(TimmFiles(name))
    return load_model(source, device="cpu")[:2]


@leaving_no_trace()
def export(
    model: ModelSource,
    output_dir: str | os.PathLike,
    *,
    to: str = "onnx",
    processor: VisionImageProcessor | None = None,
    overwrite_output_dir: bool = False,
    num_attention_heads: int | None = None,
) -> dict[str, Any]:
    """Write a model in another form, as `hf-vit-igpt convert` does. An export is checked against the original first.

    Args:
        model: As for `Predictor`, with `processor`; or a timm model's folder or Hub id, a LoRA adapter, or a
            torchvision file.
        to: `"onnx"`, `"transformers"`, or `"native"` for this package's own form.
        num_attention_heads: For a torchvision file of no standard size.
    """
    if to not in _WRITERS:
        raise InputError(f"cannot convert to {to!r}; the targets are {', '.join(_WRITERS)}")
    folder = OutputFolder(output_dir)
    folder.check_free(overwrite_output_dir)
    with saved_somewhere(model, processor) as source:
        network, processor = _read(source, num_attention_heads)
        folder.check_not_source(source)
    # A graph may stand beside the model that it came from, but beside no other.
    joins_source = to == "onnx" and Path(source).resolve() == folder.path.resolve()
    with folder.replacing(*() if joins_source else (MODEL, DESCRIPTION)) as staging:
        result = _WRITERS[to](network.cpu().eval(), processor, staging)
        for file in set(staging.iterdir()) - set(staging.glob("model.onnx*")) if joins_source else ():
            file.unlink()
    return {"output_dir": str(folder.path), **result}
