"""`convert`: another library's model, saved as one of ours."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..convert.timm_vit import from_timm
from ..convert.torchvision_vit import from_torchvision
from ..data.loading import HUB_ID
from .opening import open_as_saved
from .run_folder import check_free


def _is_timm(source: str) -> bool:
    findable = (Path(source) / "config.json").is_file() or HUB_ID.fullmatch(source)
    return bool(findable) and "architecture" in PreTrainedConfig.get_config_dict(source)[0]


def convert(
    source: str | os.PathLike,
    to: str,
    output_dir: str | os.PathLike,
    *,
    overwrite_output_dir: bool = False,
    num_attention_heads: int | None = None,
) -> dict[str, Any]:
    """`source` is a torchvision state-dict file, or the folder or Hub id of a timm or transformers model."""
    if to != "native":
        raise ValueError(f"cannot convert to {to!r}; the only target is native")
    check_free(Path(output_dir), overwrite_output_dir)
    if Path(source).is_file():
        model, processor = from_torchvision(Path(source), num_attention_heads)
    elif num_attention_heads is not None:
        raise ValueError("num_attention_heads is for torchvision files; other sources record theirs")
    elif _is_timm(name := os.fspath(source).removeprefix("hf-hub:").removeprefix("hf_hub:")):
        model, processor = from_timm(name)
    else:
        model, processor = open_as_saved(source)
    model.save_pretrained(output_dir)
    processor.save_pretrained(output_dir)
    return {"output_dir": str(output_dir), "class": type(model).__name__, "num_parameters": model.num_parameters()}
