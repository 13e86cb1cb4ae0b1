"""`export`: another library's model as one of ours, or ours for another library."""

import os
from pathlib import Path
from typing import Any

from ..convert import targets
from ..convert.timm_models import from_timm, is_timm_model
from ..convert.torchvision_vit import from_torchvision
from ..global_state import restore_global_state
from ..hub.loading import is_adapter, load_processor, saved_class
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, UnusedOptionError
from ..outputs.folders import OutputFolder
from ..outputs.ownership import DESCRIPTION, MODEL
from ..ranges import checks_arguments
from ..speed.calibration import calibration_images
from ..tasks import task_of
from ..tasks.base.inference import TaskInference
from ..tasks.loading import ModelSource, as_saved_model, load_model
from ..training.lora import merge_adapter


@checks_arguments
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
    targets.check_target(to, is_calibrated=calibration_data is not None)
    folder = OutputFolder(output_dir)
    with folder.locked():
        folder.check_free(overwrite_output_dir)

        with as_saved_model(model, processor) as source:
            if Path(source).is_file():
                network, processor = from_torchvision(Path(source), num_attention_heads)
            elif num_attention_heads is not None:
                raise InputError("num_attention_heads is for torchvision files; other sources record theirs")
            elif is_adapter(source):
                family, model_class = saved_class(source)
                network = merge_adapter(model_class, source)
                processor = load_processor(family, source)
            elif is_timm_model(source):
                network, processor = from_timm(source)
            else:
                overrides: dict[str, Any] = {"restorations": [restoration]} if restoration else {}
                loaded = load_model(source, device="cpu", **overrides)
                network = loaded.model
                processor = loaded.processor
            folder.check_not_source(source)
        if restoration and not hasattr(network.config, "restorations"):
            raise UnusedOptionError("restoration", "is for an IPT")
        network = network.cpu().eval()

        calibration = []
        if calibration_data is not None:
            targets.check_can_calibrate(network, processor)
            calibration = calibration_images(network, calibration_data, processor)

        # A graph may join the folder of the model that it came from. Any other model in the folder is replaced.
        joins_source = to in targets.GRAPH_WRITERS and Path(source).resolve() == folder.path.resolve()
        replaced_kinds = () if joins_source else (MODEL, DESCRIPTION)
        with folder.replacing(*replaced_kinds) as staging:
            if to in targets.CHECKPOINT_WRITERS:
                result = targets.CHECKPOINT_WRITERS[to](network, processor, staging)
            else:
                task = task_of(network)
                inference_class = task.inference if task else TaskInference
                inference = inference_class(network.config, processor)
                result = targets.write_graph(
                    network,
                    processor,
                    staging,
                    runtime=to,
                    calibration=calibration,
                    task_name=task.name if task else None,
                    task_settings={"suffixes": inference.suffixes(), **inference.export_facts()},
                )
                targets.keep_users_script(folder, staging)
            if joins_source:
                targets.keep_model_files(staging)
    return {"output_dir": str(folder.path), **result}
