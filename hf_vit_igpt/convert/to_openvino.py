"""Any function of a module's weights as an OpenVINO graph, in float32 or in calibrated int8."""

import importlib.util
import logging
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..extras import import_extra
from ..hardware import int8_overflows
from ..models.base_model import without_messages

_MOST_SPIKY = 100  # a layer's largest input over their typical size; int8 has only 127 steps for it
_NUM_WATCHED = 8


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
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    pair = tuple(torch.cat([each[:1]] * 2) for each in example)  # a size of 1 could be taken for one to broadcast
    # Tracing warns of each check of a shape, which it passes once, and it reads every property of a module.
    with warnings.catch_warnings(action="ignore"), without_messages("transformers.modeling_utils", "loss_type"):
        decoder = TorchScriptPythonDecoder(call, example_input=pair, trace_kwargs={"check_trace": False})
    frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
    graph = frontend.convert(frontend.load(decoder))
    for parameter, each in zip(graph.get_parameters(), pair, strict=True):
        shape = [-1, *each.shape[1:-2], -1, -1] if is_any_size else [-1, *each.shape[1:]]
        parameter.set_partial_shape(ov.PartialShape(shape))
        parameter.set_element_type(ov.Type(each.numpy().dtype))
    graph.validate_nodes_and_infer_types()
    return graph


def _spiky_layers(call: Call, samples: Sequence[Sequence[Tensor]]) -> list[str]:
    """Those in which a few tokens are so large that a step which fits them would round the others to nothing."""
    found: set[str] = set()

    def note(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        peaks = inputs[0].abs().amax(-1)
        if peaks.max() > _MOST_SPIKY * peaks.median():
            found.add(name)

    with ExitStack() as hooks:
        for name, layer in call.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        for inputs in samples[:_NUM_WATCHED]:
            call(*inputs)
    return sorted(found)


X = dict(alpha=0.5, more=(), bias=True)


def quantized(graph: Any, call: Call, samples: Sequence[Sequence[Tensor]]) -> Any:
    """Static quantization with SmoothQuant (Xiao et al., 2023)."""
    nncf = import_silently("nncf")
    nncf.set_log_level(logging.ERROR)
    in_float = [
        ".*aten::(bmm|matmul).*",
        *(f".*{re.escape(name)}/.*" for name in _spiky_layers(call, samples)),
        *X["more"],
    ]
    X["float"] = in_float
    with redirect_stdout(StringIO()):  # progress bars
        return nncf.quantize(
            graph,
            nncf.Dataset(samples, lambda inputs: [each.numpy() for each in inputs]),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(patterns=in_float, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE if int8_overflows() else nncf.OverflowFix.DISABLE,
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=X["alpha"]),
                disable_bias_correction=not X["bias"],
            ),
        )


def as_arrays(graph: Any) -> dict[str, np.ndarray]:
    """The bytes of OpenVINO's two files."""
    with TemporaryDirectory() as folder:
        import_silently("openvino").save_model(graph, file := Path(folder, "model.xml"), compress_to_fp16=False)
        return {"graph": np.fromfile(file, np.uint8), "weights": np.fromfile(file.with_suffix(".bin"), np.uint8)}
