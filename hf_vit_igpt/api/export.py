"""`export`: another library's model as one of ours, or ours for another library."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..convert.checking import trial_inputs
from ..convert.standalone import SCRIPT_NAME, Exported
from ..convert.timm_files import TimmFiles
from ..convert.timm_tnt import from_timm_tnt
from ..convert.timm_vit import from_timm_vit
from ..convert.to_onnx import to_onnx
from ..convert.to_openvino import to_openvino
from ..convert.to_stock import to_stock
from ..convert.torchvision_vit import from_torchvision
from ..global_state import restore_global_state
from ..hub.loading import is_adapter, load_processor, saved_class
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, as_input_error
from ..models.remote_code import LOCAL_PATHS_FILE, is_hub_id, saved_code
from ..models.vit_processor import PatchViTImageProcessor
from ..outputs.folders import OutputFolder
from ..outputs.ownership import DESCRIPTION, MODEL
from ..speed.calibration import calibration_images
from ..tasks import task_of
from ..tasks.base.inference import Model, TaskInference
from ..tasks.loading import ModelSource, as_saved_model, load_model
from ..training.lora import merge_adapter

logger = logging.getLogger(__name__)


def _to_native(model: Model, processor: VisionImageProcessor, folder: Path) -> dict[str, Any]:
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"class": type(model).__name__, "num_parameters": model.num_parameters()}


_WRITERS = {"native": _to_native, "transformers": to_stock}
_GRAPH_WRITERS = {"onnx": to_onnx, "openvino": to_openvino}


@torch.no_grad()
def _to_graph(model: Model, processor: VisionImageProcessor, folder: Path, to: str, data: Any) -> dict[str, Any]:
    if data is not None and "pixel_values" not in model._export_inputs(trial_inputs(model, processor, 1)):
        raise InputError(f"the graph of a {type(model).__name__} reads no pixel values, so it has no static int8")
    exported = Exported(model, processor, [] if data is None else calibration_images(model, data, processor)).eval()
    result, task = exported.compared(_GRAPH_WRITERS[to](exported, folder)), task_of(model)
    inference = (task.inference if task else TaskInference)(model.config, processor)
    exported.write_settings(
        folder, to, task.name if task else None, {"suffixes": inference.suffixes(), **inference.export_facts()}
    )
    return result


def _is_timm(source: str) -> bool:
    findable = Path(source, "config.json").is_file() or is_hub_id(source)
    with as_input_error(f"cannot load {source}", OSError):
        return findable and "architecture" in PreTrainedConfig.get_config_dict(source)[0]


def _from_timm(saved: TimmFiles) -> tuple[Model, VisionImageProcessor]:
    model = from_timm_tnt(saved) if saved.architecture.startswith("tnt_") else from_timm_vit(saved)
    return model, PatchViTImageProcessor(**saved.processor_options(), num_channels=model.config.num_channels)


def _read(source: str, num_attention_heads: int | None, fields: dict[str, Any]) -> tuple[Model, VisionImageProcessor]:
    if Path(source).is_file():
        return from_torchvision(Path(source), num_attention_heads)
    if num_attention_heads is not None:
        raise InputError("num_attention_heads is for torchvision files; other sources record theirs")
    if is_adapter(source):
        family, model_class = saved_class(source)
        return merge_adapter(model_class, source), load_processor(family, source)
    if _is_timm(name := source.removeprefix("hf-hub:").removeprefix("hf_hub:")):
        return _from_timm(TimmFiles(name))
    return load_model(source, device="cpu", **fields)[:2]


@restore_global_state()
def export(
    model: ModelSource,
    output_dir: str | os.PathLike,
    *,
    to: str = "onnx",
    processor: VisionImageProcessor | None = None,
    overwrite_output_dir: bool = False,
    num_attention_heads: int | None = None,
    calibration_data: Any = None,
    restoration: str | None = None,
) -> dict[str, Any]:
    """Write a model in another form, as `hf-vit-igpt convert` does. An export is checked against the original first.

    Args:
        model: As for `Predictor`, with `processor`; or a timm model's folder or Hub id, a LoRA adapter, or a
            torchvision file.
        to: `"onnx"` or `"openvino"`, with a `predict.py` that needs no PyTorch; `"transformers"`; or `"native"` for
            this package's own form.
        num_attention_heads: For a torchvision file of no standard size.
        calibration_data: Images for a graph in static int8, as for `optimize`.
        restoration: The one to export, of an IPT that has several.
    """
    if to not in (targets := [*_WRITERS, *_GRAPH_WRITERS]):
        raise InputError(f"cannot convert to {to!r}; the targets are {', '.join(targets)}")
    if calibration_data is not None and to not in _GRAPH_WRITERS:
        raise InputError(f"calibration_data is for {' and '.join(_GRAPH_WRITERS)}, not for {to}")
    folder = OutputFolder(output_dir)
    folder.check_free(overwrite_output_dir)
    with as_saved_model(model, processor) as source:
        network, processor = _read(source, num_attention_heads, {"restorations": [restoration]} if restoration else {})
        folder.check_not_source(source)
    # A graph may stand beside the model that it came from, but beside no other.
    joins_source = to in _GRAPH_WRITERS and Path(source).resolve() == folder.path.resolve()
    with folder.replacing(*() if joins_source else (MODEL, DESCRIPTION)) as staging:
        network = network.cpu().eval()
        if to in _GRAPH_WRITERS:
            result = _to_graph(network, processor, staging, to, calibration_data)
        else:
            result = _WRITERS[to](network, processor, staging)
        if folder.is_users(SCRIPT_NAME) and (staging / SCRIPT_NAME).exists():
            logger.warning(f"{folder.path / SCRIPT_NAME} is your own, so it stays.")
            (staging / SCRIPT_NAME).unlink()
        if joins_source:  # the model's own files stay as they are
            code = [file.name for file in saved_code(staging)]
            for name in ("config.json", "preprocessor_config.json", LOCAL_PATHS_FILE, *code):
                (staging / name).unlink(missing_ok=True)
    return {"output_dir": str(folder.path), **result}
