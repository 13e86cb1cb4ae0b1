"""Any module's `forward`, run by OpenVINO. A graph is traced for each call signature, when that is first seen."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from ..convert.checking import calibration_inputs
from ..convert.to_openvino import TracedFunction, get_core, import_without_telemetry, quantize, serialize, trace
from ..hardware import int8_overflows
from .cache import Arrays, load_or_build
from .guarding import describe_mismatch, has_hooks
from .memory import memory_mapped_copies, release_memory
from .merging import Merging

logger = logging.getLogger(__name__)

_MAX_GRAPHS = 3  # each holds a copy of the weights
_MAX_PIXELS = 2048**2  # a graph for any size checks no limits, so larger images go to the model's own code
_MAX_INPUT_VALUES_PER_CALL = 2**21  # more would take memory and gain no speed
_INTERMEDIATE_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True)
class OpenVinoOptions:
    is_lossy: bool  # allows bf16 where the CPU has it
    calibration: Sequence[Tensor]  # for int8: the `pixel_values` of one image each
    is_any_size: bool  # the module's code has no branch or constant that depends on the image's size
    merging: Merging | None


@dataclass(frozen=True)
class _CompiledGraph:
    request: Any  # an `openvino.InferRequest`
    weights: Tensor  # the request reads them, and does not keep them alive
    output_class: type  # `Tensor` or a `ModelOutput`
    output_names: list[str]

    def __call__(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        values_per_image = inputs[0][0].numel()
        images_per_call = max(1, _MAX_INPUT_VALUES_PER_CALL // values_per_image)
        split_inputs = [tensor.detach().contiguous().split(images_per_call) for tensor in inputs]
        results = []
        for chunk in zip(*split_inputs, strict=True):
            results.append(self.request.infer([tensor.numpy() for tensor in chunk]))
        return {
            name: torch.cat([torch.from_numpy(result[index]) for result in results])
            for index, name in enumerate(self.output_names)
        }


def _named_outputs(output: Any) -> dict[str, Tensor]:
    return {"output": output} if isinstance(output, Tensor) else dict(output)


class OpenVinoForward:
    """Replaces `module.forward`. The module's own method still serves the calls that a graph cannot."""

    def __init__(self, module: Any, options: OpenVinoOptions) -> None:
        self.module = module
        self.options = options
        self.lock = RLock()
        self.graphs: dict[str, _CompiledGraph | None] = {}  # by signature; None for one that failed its check
        self.valid_ids: set[tuple[str, int]] = set()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.module, self.options)  # graphs and locks cannot be copied

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, flags = self._split_arguments(args, kwargs)
        if not self._can_run(tensors, flags):
            return self._plain_forward(*args, **kwargs)
        return_dict = True
        if hasattr(self.module, "config"):  # one graph serves both forms of output
            return_dict = flags.get("return_dict", self.module.config.return_dict)
            flags["return_dict"] = True
        signature = self._signature(tensors, flags)
        with self.lock:
            if signature not in self.graphs and len(self.graphs) < _MAX_GRAPHS:
                self.graphs[signature] = self._build_checked_graph(signature, tensors, flags)
                release_memory()
            graph = self.graphs.get(signature)
            if graph is None:
                return self._plain_forward(*args, **kwargs)
            self._check_ids(tensors, flags)
            outputs = graph(list(tensors.values()))
        if graph.output_class is Tensor:
            return outputs["output"]
        output = graph.output_class(**outputs)
        return output if return_dict else output.to_tuple()

    def _plain_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def _split_arguments(self, args: tuple, kwargs: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Name a call's arguments, and separate the tensors from the rest. Those that are None are dropped."""
        arguments = inspect.signature(type(self.module).forward).bind(None, *args, **kwargs).arguments
        extra_arguments = arguments.pop("kwargs", {})
        tensors = {}
        flags = {}
        for name, value in (extra_arguments | arguments).items():
            if isinstance(value, Tensor):
                tensors[name] = value
            elif value is not None:
                flags[name] = value
        return tensors, flags

    def _can_run(self, tensors: dict[str, Tensor], flags: dict[str, Any]) -> bool:
        inputs = list(tensors.values())
        batch_sizes = {tensor.shape[:1] for tensor in inputs}
        if len(batch_sizes) != 1 or not all(tensor.is_cpu and tensor.ndim and tensor.numel() for tensor in inputs):
            return False
        if inputs[0].dtype != torch.float32 or next(self.module.parameters()).dtype != torch.float32:
            return False
        if self.options.is_any_size and inputs[0].shape[-2:].numel() > _MAX_PIXELS:
            return False
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return False
        return self._supports_flags(flags) and not self._is_observed()

    def _supports_flags(self, flags: dict[str, Any]) -> bool:
        config = getattr(self.module, "config", None)
        for name in _INTERMEDIATE_OUTPUT_FLAGS:
            if flags.get(name, getattr(config, name, False)):
                return False
        return all(isinstance(value, bool | str) for value in flags.values())

    def _is_observed(self) -> bool:
        """Whether a hook or torch.compile expects the module's own layers to run."""
        return any(has_hooks(child) for child in self.module.children()) or torch.compiler.is_compiling()

    def _signature(self, tensors: dict[str, Tensor], flags: dict[str, Any]) -> str:
        """Describe all that is constant in a graph: the flags, the dtypes, and the sizes of the fixed axes."""
        fixed_axes = slice(1, -2) if self.options.is_any_size else slice(1, None)
        inputs = [(name, tensor.ndim, tensor.shape[fixed_axes], tensor.dtype) for name, tensor in tensors.items()]
        return repr([sorted(flags.items()), inputs])

    def _check_ids(self, tensors: dict[str, Tensor], flags: dict[str, Any]) -> None:
        """Show each new camera or view id to the module, which refuses an unknown one. A graph would accept it."""
        for name, ids in tensors.items():
            if ids.ndim != 1:
                continue
            for row, value in enumerate(ids.tolist()):
                if (name, value) not in self.valid_ids:
                    one_row = {key: tensor[[row]] for key, tensor in tensors.items()}
                    self._plain_forward(**one_row, **flags)
                    self.valid_ids.add((name, value))

    @torch.inference_mode(False)
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _build_checked_graph(
        self, signature: str, tensors: dict[str, Tensor], flags: dict[str, Any]
    ) -> _CompiledGraph | None:
        """Return None, with a warning, if the graph cannot be built or differs from the module on the first image."""
        example = {name: tensor[:1].clone() for name, tensor in tensors.items()}
        plain_output = self._plain_forward(**example, **flags)  # outside the `try`, as it also refuses bad input
        expected = _named_outputs(plain_output)
        options = self.options
        key = [self.module, signature, options.is_any_size, options.merging, int8_overflows(), *options.calibration]
        try:
            arrays = load_or_build(lambda: self._convert(example, flags), key, libraries=["openvino", "nncf"])
            # OpenVINO reads the weights only once, to repack them.
            (weights,) = memory_mapped_copies([torch.from_numpy(arrays.pop("weights"))])
            request = self._compile(arrays["graph"].tobytes(), weights)
            graph = _CompiledGraph(request, weights, output_class=type(plain_output), output_names=list(expected))
            found = graph(list(example.values()))
            problem = describe_mismatch(found, expected, options.is_lossy, is_merging=options.merging is not None)
        except Exception as error:  # the converter has no error class of its own
            problem = " ".join(str(error).split())[-200:]  # its messages are long, and end with the cause
        if problem is not None:
            name = type(self.module).__name__
            logger.warning(f"OpenVINO is not used for this {name}, which runs as it is: {problem}.")
            return None
        return graph

    def _convert(self, example: dict[str, Tensor], flags: dict[str, Any]) -> Arrays:
        logger.info(f"Building an OpenVINO engine for {type(self.module).__name__}. It is kept for the next start.")

        def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
            output = self._plain_forward(**dict(zip(example, inputs, strict=True)), **flags)
            return tuple(_named_outputs(output).values())

        is_any_size = self.options.is_any_size
        graph = trace(TracedFunction(self.module, forward), list(example.values()), is_any_size)
        if self.options.calibration:
            samples = [
                calibration_inputs(example, image, is_any_size, **self.module._calibration_ids(index))
                for index, image in enumerate(self.options.calibration)
            ]
            graph = quantize(graph, samples, reduce_range=int8_overflows())
        return serialize(graph)

    def _compile(self, xml: bytes, weights: Tensor) -> Any:
        openvino = import_without_telemetry("openvino")
        graph = get_core().read_model(xml, openvino.Tensor(weights.numpy(), shared_memory=True))
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # two processes would pin their threads to the same cores
        }
        if not self.options.is_lossy:
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        return get_core().compile_model(graph, "CPU", settings).create_infer_request()
