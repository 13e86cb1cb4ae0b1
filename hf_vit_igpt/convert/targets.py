"""The forms that `export` can write, and writing each."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.remote_code import LOCAL_PATHS_FILE, saved_code
from ..outputs.folders import OutputFolder
from .checking import trial_inputs
from .standalone import SCRIPT_NAME, Exported
from .to_onnx import to_onnx
from .to_openvino import to_openvino
from .to_stock import to_stock

logger = logging.getLogger(__name__)


def to_native(model: VisionPreTrainedModel, processor: VisionImageProcessor, folder: Path) -> dict[str, Any]:
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"class": type(model).__name__, "num_parameters": model.num_parameters()}


CHECKPOINT_WRITERS = {"native": to_native, "transformers": to_stock}
GRAPH_WRITERS = {"onnx": to_onnx, "openvino": to_openvino}


def check_target(target: str, is_calibrated: bool) -> None:
    targets = [*CHECKPOINT_WRITERS, *GRAPH_WRITERS]
    if target not in targets:
        raise InputError(f"cannot convert to {target!r}; the targets are {', '.join(targets)}")
    if is_calibrated and target not in GRAPH_WRITERS:
        raise InputError(f"calibration_data is for {' and '.join(GRAPH_WRITERS)}, not for {target}")


def check_can_calibrate(model: VisionPreTrainedModel, processor: VisionImageProcessor) -> None:
    graph_inputs = model._export_inputs(trial_inputs(model, processor, batch_size=1))
    if "pixel_values" not in graph_inputs:
        raise InputError(f"the graph of a {type(model).__name__} reads no pixel values, so it has no static int8")


@torch.no_grad()
def write_graph(
    model: VisionPreTrainedModel,
    processor: VisionImageProcessor,
    folder: Path,
    *,
    runtime: str,
    calibration: Sequence[Tensor],
    task_name: str | None,
    task_settings: dict[str, Any],
) -> dict[str, Any]:
    """Write a graph, compare it with the model, and add `predict.py` with the settings that it reads."""
    exported = Exported(model, processor, calibration).eval()
    run_graph = GRAPH_WRITERS[runtime](exported, folder)
    comparison = exported.compared(run_graph)
    exported.write_settings(folder, runtime, task_name, task_settings)
    return comparison


def keep_users_script(folder: OutputFolder, staging: Path) -> None:
    """Take our `predict.py` out of `staging` if it would replace one that the user wrote."""
    if folder.is_users(SCRIPT_NAME) and (staging / SCRIPT_NAME).exists():
        logger.warning(f"{folder.path / SCRIPT_NAME} is your own, so it stays.")
        (staging / SCRIPT_NAME).unlink()


def keep_model_files(staging: Path) -> None:
    """Take the config, the processor and their code out of `staging`, for a graph that joins its model's folder."""
    code_names = [file.name for file in saved_code(staging)]
    for name in ("config.json", "preprocessor_config.json", LOCAL_PATHS_FILE, *code_names):
        (staging / name).unlink(missing_ok=True)
