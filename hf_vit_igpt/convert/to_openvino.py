"""Any function of a module's weights as an OpenVINO graph, in float32 or in calibrated int8.

OpenVINO is an extra, so it is imported late. A `graph` here is an `openvino.Model`.
"""

import ctypes
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..extras import import_extra
from ..models.logs import suppress_logs
from .standalone import Exported, Runner


def to_openvino(exported: Exported, folder: Path) -> Runner:
    """Write `model.xml`, in int8 if there are calibration samples. Return a function that runs the file."""
    openvino = import_without_telemetry("openvino")
    function = TracedFunction(exported, lambda *inputs: exported(inputs))
    graph = trace(function, list(exported.example.values()), exported.is_any_size)
    if exported.samples:
        graph = quantize(graph, exported.samples, reduce_range=True)  # the CPU that will run it may lack VNNI
    for port, name in zip(graph.inputs, exported.example, strict=True):
        port.get_tensor().set_names({name})
    for port, name in zip(graph.outputs, exported.output_names, strict=True):
        port.get_tensor().set_names({name})
    file = folder / "model.xml"
    openvino.save_model(graph, file, compress_to_fp16=False)
    compiled = get_core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: compiled(inputs).to_tuple()


def has_openvino() -> bool:
    return all(importlib.util.find_spec(name) for name in ("openvino", "nncf"))


def import_without_telemetry(name: str) -> ModuleType:
    """OpenVINO and NNCF report their use to a server, unless they find no telemetry package as they load."""
    telemetry = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing it now raises ImportError
    try:
        return import_extra(name, "openvino")
    finally:
        if telemetry is None:
            del sys.modules["openvino_telemetry"]
        else:
            sys.modules["openvino_telemetry"] = telemetry


@cache
def get_core() -> Any:
    """Return the one `openvino.Core` of this process.

    Each core gives its thread a stack for signal handlers. Two that are freed out of order leave a freed stack in
    place, and the next signal, even a child's exit, then kills the process.
    """
    core = import_without_telemetry("openvino").Core()
    core.get_versions("CPU")  # loads the CPU plugin, which installs that stack
    return core


@contextmanager
def _restore_signal_stack() -> Iterator[None]:
    """Put back the stack of `get_core` after a library has made and freed cores of its own."""
    get_core()
    if sys.platform != "linux":
        yield
        return
    sigaltstack = ctypes.CDLL(None).sigaltstack
    stack = ctypes.create_string_buffer(64)  # room for a `stack_t`
    sigaltstack(None, stack)
    try:
        yield
    finally:
        sigaltstack(stack, None)


class TracedFunction(nn.Module):
    """`function` takes tensors and returns a tuple of them. It reads no weights but those of `module`."""

    def __init__(self, module: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.module = module
        self.function = function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.function(*inputs)


def trace(function: TracedFunction, example: Sequence[Tensor], is_any_size: bool = False) -> Any:
    """Convert to a graph whose batch size is free. With `is_any_size`, the last two axes are free too.

    This calls the PyTorch front end directly, because `openvino.convert_model` does not do the job:
    - It folds no constants, so a convolution with a frozen batch norm would not be quantized.
    - When it fails, it leaves the root logger at the level ERROR, which would hide our warning of that failure.
    - It sends telemetry if the user's program imported OpenVINO before we did.
    """
    openvino = import_without_telemetry("openvino")
    from openvino._offline_transformations import apply_moc_transformations
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    # Two images, because the tracer could take an axis of size 1 for one that broadcasts.
    inputs = tuple(torch.cat([tensor[:1], tensor[:1]]) for tensor in example)
    # The tracer warns of each check of a shape. It also reads every property of a module, and `loss_function` warns.
    with warnings.catch_warnings(action="ignore"), suppress_logs("transformers.modeling_utils", "loss_type"):
        decoder = TorchScriptPythonDecoder(function, example_input=inputs, trace_kwargs={"check_trace": False})
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    graph = frontend.convert(frontend.load(decoder))
    for parameter, tensor in zip(graph.get_parameters(), inputs, strict=True):
        shape = [-1, *tensor.shape[1:-2], -1, -1] if is_any_size else [-1, *tensor.shape[1:]]
        parameter.set_partial_shape(openvino.PartialShape(shape))
        parameter.set_element_type(openvino.Type(tensor.numpy().dtype))
    graph.validate_nodes_and_infer_types()
    apply_moc_transformations(graph, cf=True, smart_reshape=False)  # `cf` is constant folding
    return graph


def quantize(graph: Any, samples: Sequence[Sequence[Tensor]], reduce_range: bool) -> Any:
    """Quantize the products with weights statically. With `reduce_range`, the weights have 7 bits.

    A trained ViT needs its few largest activations, so ranges are not clipped, and SmoothQuant (Xiao et al., 2023)
    moves only half of their magnitude into the weights.
    """
    nncf = import_without_telemetry("nncf")
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    parameters = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if reduce_range else nncf.OverflowFix.DISABLE,
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.5),
        disable_bias_correction=True,
        activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
    )
    with (
        _restore_signal_stack(),
        redirect_stdout(StringIO()),  # progress bars
        suppress_logs("nncf"),
        suppress_logs("torch.utils.cpp_extension", "No CUDA runtime"),  # as NNCF loads its part for PyTorch
    ):
        return nncf.quantize(
            graph,
            nncf.Dataset(samples, lambda inputs: [tensor.numpy() for tensor in inputs]),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(patterns=[".*aten::(bmm|matmul).*"], validate=False),  # of two activations
            advanced_parameters=parameters,
        )


def serialize(graph: Any) -> dict[str, np.ndarray]:
    """Return the bytes of OpenVINO's two files, as `graph` and `weights`."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "model.xml")
        import_without_telemetry("openvino").save_model(graph, file, compress_to_fp16=False)
        return {"graph": np.fromfile(file, np.uint8), "weights": np.fromfile(file.with_suffix(".bin"), np.uint8)}
