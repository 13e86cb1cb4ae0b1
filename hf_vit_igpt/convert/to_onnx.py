"""Our models as ONNX graphs with a free batch size."""

import logging
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch

from ..extras import import_extra
from .runtime import onnxruntime
from .standalone import Exported, Runner


def _quantize(exported: Exported, source: Path, target: Path) -> None:
    """The weights have 7 bits, so that sums cannot overflow on a CPU without VNNI."""
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = (
        {name: each.numpy() for name, each in zip(exported.example, inputs, strict=True)} for inputs in exported.samples
    )
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # advice, through the root logger
    try:
        quantize_static(
            source,
            target,
            SimpleNamespace(get_next=partial(next, feeds, None)),
            op_types_to_quantize=["MatMul", "Conv"],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
    finally:
        logging.disable(level)


def to_onnx(exported: Exported, folder: Path) -> Runner:
    import_extra("onnxscript", "onnx")
    file, inputs = folder / "model.onnx", exported.example
    shapes = [
        {0: "batch"} | ({each.ndim - 2: "height", each.ndim - 1: "width"} if exported.is_any_size else {})
        for each in inputs.values()
    ]
    with warnings.catch_warnings(action="ignore"):  # the exporter's remarks on its own internals
        program = torch.onnx.export(
            exported,
            (tuple(inputs.values()),),
            input_names=list(inputs),
            output_names=exported.output_names,
            dynamic_shapes=(tuple(shapes),),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    if exported.samples:
        with TemporaryDirectory() as scratch:
            program.save(source := Path(scratch, file.name))
            _quantize(exported, source, file)
    else:
        program.save(file)
    return partial(onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run, None)
