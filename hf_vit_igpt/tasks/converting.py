"""`convert`: another library's model as one of ours, or ours for another library."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..convert.timm_files import TimmFiles
from ..convert.timm_tnt import from_timm_tnt
from ..convert.timm_vit import from_timm_vit
from ..convert.to_onnx import to_onnx
from ..convert.to_stock import to_stock
from ..convert.torchvision_vit import from_torchvision
from ..data.loading import is_hub_id
from ..models.vit_processor import PatchViTImageProcessor
from ..training.lora import is_adapter, merge_adapter
from ..training.model_card import remove_card
from .opening import open_as_saved, saved_class
from .run_folder import check_free


def _to_native(model: Any, processor: Any, folder: Path) -> dict[str, Any]:
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"class": type(model).__name__, "num_parameters": model.num_parameters()}


_WRITERS = {"native": _to_native, "transformers": to_stock, "onnx": to_onnx}


def _is_timm(source: str) -> bool:
    findable = (Path(source) / "config.json").is_file() or is_hub_id(source)
    return findable and "architecture" in PreTrainedConfig.get_config_dict(source)[0]


def _from_timm(saved: TimmFiles) -> tuple[Any, Any]:
    model = from_timm_tnt(saved) if saved.architecture.startswith("tnt_") else from_timm_vit(saved)
    return model, PatchViTImageProcessor(**saved.processor_options(), num_channels=model.config.num_channels)


def _read(source: str | os.PathLike, num_attention_heads: int | None) -> tuple[Any, Any]:
    if Path(source).is_file():
        return from_torchvision(Path(source), num_attention_heads)
    if num_attention_heads is not None:
        raise ValueError("num_attention_heads is for torchvision files; other sources record theirs")
    if is_adapter(source):
        family, model_class = saved_class(source)
        return merge_adapter(model_class, source), family.processor_class.from_pretrained(source)
    if _is_timm(name := os.fspath(source).removeprefix("hf-hub:").removeprefix("hf_hub:")):
        return _from_timm(TimmFiles(name))
    return open_as_saved(source)


def convert(
    source: str | os.PathLike,
    to: str,
    output_dir: str | os.PathLike,
    *,
    overwrite_output_dir: bool = False,
    num_attention_heads: int | None = None,
) -> dict[str, Any]:
    """`source` is a model's folder or Hub id (ours, transformers' or timm's), a LoRA adapter or a torchvision file."""
    if to not in _WRITERS:
        raise ValueError(f"cannot convert to {to!r}; the targets are {', '.join(_WRITERS)}")
    folder = Path(output_dir).expanduser()
    check_free(folder, overwrite_output_dir)
    model, processor = _read(source, num_attention_heads)
    model._check_room_for_code(folder)
    with tempfile.TemporaryDirectory() as staging:  # an export that fails its check leaves nothing behind
        result = _WRITERS[to](model.cpu().eval(), processor, Path(staging))
        folder.mkdir(parents=True, exist_ok=True)
        if to != "onnx":  # which may stand beside the model that it came from
            remove_card(folder)
        for file in Path(staging).iterdir():
            shutil.move(file, folder / file.name)
    return {"output_dir": str(folder), **result}
