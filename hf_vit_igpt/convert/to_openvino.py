"""Any function of a module's weights as an OpenVINO graph, in float32 or in calibrated int8."""

import ctypes
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..extras import import_extra
from ..models.logs import suppress_logs
from .standalone import Exported, Runner


def has_openvino() -> bool:
    return all(importlib.util.find_spec(name) for name in ("openvino", "nncf"))


def import_silently(name: str) -> Any:
    """OpenVINO and NNCF report their use to a server, unless they find no telemetry package as they load."""
    telemetry = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_extra(name, "openvino")
    finally:
        del sys.modules["openvino_telemetry"]
        sys.modules.update({"openvino_telemetry": telemetry} if telemetry else {})


@cache
def core() -> Any:
    """One for the life of the process.

    Each core gives its thread a stack for signal handlers. Two that are freed out of order leave a freed one in place,
    and the next signal, even a child's exit, then kills the process.
    """
    (made := import_silently("openvino").Core()).get_versions("CPU")
    return made


@contextmanager
def _keeping_signal_stack() -> Iterator[None]:
    """Around a library that makes cores of its own."""
    core()
    exchange = ctypes.CDLL(None).sigaltstack if sys.platform == "linux" else lambda *_: 0
    exchange(None, before := ctypes.create_string_buffer(64))
    try:
        yield
    finally:
        exchange(before, None)


class _PlainTransposes(TorchFunctionMode):
    """OpenVINO has no rule for `mT`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].transpose(-2, -1) if func == Tensor.mT.__get__ else func(*args, **kwargs or {})  # type: ignore[attr-defined]


class Call(nn.Module):
    """`function` takes tensors and returns a tuple of them. It reads no weights but those of `part`."""

    def __init__(self, part: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.part, self.function = part, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _PlainTransposes():
            return self.function(*inputs)


def traced(call: Call, example: Sequence[Tensor], is_any_size: bool = False) -> Any:
    """The batch size is free and, with `is_any_size`, the last two axes too."""
    ov = import_silently("openvino")
    from openvino._offline_transformations import apply_moc_transformations
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    pair = tuple(torch.cat([each[:1]] * 2) for each in example)  # a size of 1 could be taken for one to broadcast
    # Tracing warns of each check of a shape, which it passes once, and it reads every property of a module.
    with warnings.catch_warnings(action="ignore"), suppress_logs("transformers.modeling_utils", "loss_type"):
        decoder = TorchScriptPythonDecoder(call, example_input=pair, trace_kwargs={"check_trace": False})
    frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
    graph = frontend.convert(frontend.load(decoder))
    for parameter, each in zip(graph.get_parameters(), pair, strict=True):
        shape = [-1, *each.shape[1:-2], -1, -1] if is_any_size else [-1, *each.shape[1:]]
        parameter.set_partial_shape(ov.PartialShape(shape))
        parameter.set_element_type(ov.Type(each.numpy().dtype))
    graph.validate_nodes_and_infer_types()
    # As `convert_model` does. A weight that is still computed in the graph would not be quantized.
    apply_moc_transformations(graph, cf=True, smart_reshape=False)
    return graph


def quantized(graph: Any, samples: Sequence[Sequence[Tensor]], overflows: bool) -> Any:
    """Static quantization of the products with weights. Where int8 sums may overflow, the weights have 7 bits.

    A trained ViT needs its few largest values, so ranges are not clipped, and SmoothQuant (Xiao et al., 2023) moves
    only half of their size into the weights.
    """
    nncf = import_silently("nncf")
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    logging.getLogger("nncf").setLevel(logging.ERROR)
    # Progress bars, and a remark as NNCF loads its part for PyTorch.
    with (
        _keeping_signal_stack(),
        redirect_stdout(StringIO()),
        suppress_logs("torch.utils.cpp_extension", "No CUDA runtime"),
    ):
        return nncf.quantize(
            graph,
            nncf.Dataset(samples, lambda inputs: [each.numpy() for each in inputs]),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(patterns=[".*aten::(bmm|matmul).*"], validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE if overflows else nncf.OverflowFix.DISABLE,
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.5),
                disable_bias_correction=True,
                activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
            ),
        )


def to_openvino(exported: Exported, folder: Path) -> Runner:
    ov = import_silently("openvino")
    graph = traced(Call(exported, lambda *inputs: exported(inputs)), [*exported.example.values()], exported.is_any_size)
    if exported.samples:
        graph = quantized(graph, exported.samples, overflows=True)  # the CPU that will run it is not known
    for ports, names in ((graph.inputs, exported.example), (graph.outputs, exported.output_names)):
        for port, name in zip(ports, names, strict=True):
            port.get_tensor().set_names({name})
    ov.save_model(graph, folder / "model.xml", compress_to_fp16=False)
    compiled = core().compile_model(folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: compiled(inputs).to_tuple()


def as_arrays(graph: Any) -> dict[str, np.ndarray]:
    """The bytes of OpenVINO's two files."""
    with TemporaryDirectory() as folder:
        import_silently("openvino").save_model(graph, file := Path(folder, "model.xml"), compress_to_fp16=False)
        return {"graph": np.fromfile(file, np.uint8), "weights": np.fromfile(file.with_suffix(".bin"), np.uint8)}
