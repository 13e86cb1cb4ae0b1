"""A call of any module, traced into an OpenVINO graph."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..convert.checking import calibration_inputs
from ..convert.to_openvino import TracedFunction, get_core, import_without_telemetry, quantize, serialize, trace
from ..hardware import has_fast_bf16, int8_overflows
from .cache import Arrays, load_or_build
from .memory import memory_mapped_copies
from .openvino_session import compile_graph

logger = logging.getLogger(__name__)

Function = Callable[..., tuple[Tensor, ...]]  # of tensors whose first axis is the batch

_MAX_INPUT_VALUES_PER_CALL = 2**21  # more would take memory and gain no speed


@dataclass(frozen=True)
class _CompiledGraph:
    request: Any  # an `openvino.InferRequest`
    weights: Tensor  # the request reads them, and does not keep them alive

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values_per_image = inputs[0][0].numel()
        images_per_call = max(1, _MAX_INPUT_VALUES_PER_CALL // values_per_image)
        split_inputs = [tensor.detach().contiguous().split(images_per_call) for tensor in inputs]
        results = []
        for chunk in zip(*split_inputs, strict=True):
            arrays = self.request.infer([tensor.numpy() for tensor in chunk]).to_tuple()
            results.append([torch.from_numpy(array) for array in arrays])
        return tuple(torch.cat(chunks) for chunks in zip(*results, strict=True))


@dataclass(frozen=True)
class TracedModule:
    module: Any
    function: Function  # calls the module with inputs like `example`
    example: dict[str, Tensor]
    signature: str  # describes all that is constant in the call
    is_any_size: bool

    def compile(self, num_threads: int, allows_bf16: bool, calibration: Sequence[Tensor] = ()) -> Function:
        """With `calibration`, the `pixel_values` of one image each, the graph is in static int8."""
        key = [self.module, self.signature, self.is_any_size, int8_overflows(), *calibration]
        arrays = load_or_build(lambda: self._convert(calibration), key, libraries=["openvino", "nncf"])
        # OpenVINO reads the weights only once, to repack them.
        (weights,) = memory_mapped_copies([torch.from_numpy(arrays.pop("weights"))])
        shared_weights = import_without_telemetry("openvino").Tensor(weights.numpy(), shared_memory=True)
        graph = get_core().read_model(arrays["graph"].tobytes(), shared_weights)

        def compile_with(bf16: bool) -> Function:
            return _CompiledGraph(compile_graph(graph, num_threads, bf16).create_infer_request(), weights)

        if not (calibration and allows_bf16 and has_fast_bf16(on_cpu=True)):
            return compile_with(allows_bf16)
        # With AMX, OpenVINO's mixture of int8 and bf16 is ten times less exact for some very narrow layers.
        with_bf16 = compile_with(True)
        without_bf16 = compile_with(False)
        inputs = list(self.example.values())
        expected = self.function(*inputs)[0]
        error_with, error_without = ((each(*inputs)[0] - expected).norm() for each in (with_bf16, without_bf16))
        return with_bf16 if error_with <= 2 * error_without else without_bf16

    def _convert(self, calibration: Sequence[Tensor]) -> Arrays:
        logger.info(f"Building an OpenVINO engine for {type(self.module).__name__}. It is kept for the next start.")
        example = {name: tensor[:1] for name, tensor in self.example.items()}
        graph = trace(TracedFunction(self.module, self.function), list(example.values()), self.is_any_size)
        if calibration:
            samples = [
                calibration_inputs(example, image, self.is_any_size, **self.module._calibration_ids(index))
                for index, image in enumerate(calibration)
            ]
            graph = quantize(graph, samples, reduce_range=int8_overflows())
        return serialize(graph)
