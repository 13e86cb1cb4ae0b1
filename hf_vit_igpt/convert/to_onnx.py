"""Our models as ONNX graphs with a free batch size."""

import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from ..extras import import_extra
from ..models.logs import suppress_logs
from .runtime import onnxruntime
from .standalone import Exported, Runner


def to_onnx(exported: Exported, folder: Path) -> Runner:
    """Write `model.onnx`, in int8 if there are calibration samples. Return a function that runs the file."""
    import_extra("onnxscript", "onnx")
    file = folder / "model.onnx"
    program = _export_program(exported)
    if exported.samples:
        with TemporaryDirectory() as scratch:
            float_file = Path(scratch, file.name)
            program.save(float_file)
            _quantize(exported, float_file, file)
    else:
        program.save(file)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def _export_program(exported: Exported) -> torch.onnx.ONNXProgram:
    inputs = tuple(exported.example.values())
    dynamic_shapes = []
    for tensor in inputs:
        free_axes = {0: "batch"}
        if exported.is_any_size:
            free_axes |= {tensor.ndim - 2: "height", tensor.ndim - 1: "width"}
        dynamic_shapes.append(free_axes)
    with warnings.catch_warnings(action="ignore"):  # the exporter's remarks on its own internals
        program = torch.onnx.export(
            exported,
            (inputs,),
            input_names=list(exported.example),
            output_names=exported.output_names,
            dynamic_shapes=(tuple(dynamic_shapes),),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


class _CalibrationReader:
    """The calibration samples, in the form that `quantize_static` reads."""

    def __init__(self, exported: Exported) -> None:
        self.names = list(exported.example)
        self.samples = iter(exported.samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        sample = next(self.samples, None)
        if sample is None:
            return None
        return {name: tensor.numpy() for name, tensor in zip(self.names, sample, strict=True)}


def _quantize(exported: Exported, source: Path, target: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    with suppress_logs(""):  # the quantizer gives general advice through the root logger
        quantize_static(
            source,
            target,
            _CalibrationReader(exported),
            op_types_to_quantize=["MatMul", "Conv"],
            per_channel=True,
            reduce_range=True,  # 7-bit weights, so that sums cannot overflow on a CPU without VNNI
            activation_type=QuantType.QUInt8,
            extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
