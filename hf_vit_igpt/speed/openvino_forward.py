"""Any module's `forward`, run by OpenVINO. Each kind of call is traced when it first comes."""

import inspect
import logging
from collections.abc import Sequence
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..convert.checking import calibration_inputs
from ..convert.to_openvino import Call, as_arrays, core, import_silently, quantized, traced
from ..hardware import int8_overflows
from .cache import cached
from .guarding import difference, has_hooks
from .memory import paged, release_memory
from .merging import Merging

logger = logging.getLogger(__name__)

_MAX_GRAPHS = 3  # each holds the weights
_MAX_FREE_PIXELS = 2048**2  # a graph checks no limits, so the model's own code gets larger images
_VALUES_PER_CALL = 1 << 21  # of input; more would take memory and gain no speed
_INSIDES = ("output_hidden_states", "output_attentions")


class Plan(NamedTuple):
    is_lossy: bool = False  # bf16 where the CPU has it
    calibration: Sequence[Tensor] = ()  # for int8: `pixel_values` of one image each
    is_any_size: bool = False  # the module's code has no branch or constant that depends on the image's size
    merging: Merging | None = None


class _Graph(NamedTuple):
    request: Any
    output_class: type
    output_names: list[str]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        per_call = max(1, _VALUES_PER_CALL // inputs[0][0].numel())
        chunks = zip(*(each.detach().contiguous().split(per_call) for each in inputs), strict=True)
        results = [self.request.infer([each.numpy() for each in chunk]).to_tuple() for chunk in chunks]
        return [torch.cat([*map(torch.from_numpy, parts)]) for parts in zip(*results, strict=True)]


class OpenVinoForward:
    """Stands in for `part.forward`, which still serves the calls that a graph cannot."""

    def __init__(self, part: nn.Module, plan: Plan) -> None:
        self.part, self.plan, self.lock = part, plan, RLock()
        self.graphs: dict[str, _Graph | None] = {}
        self.weights: list[Tensor] = []  # a graph does not keep its own alive
        self.valid_ids: set[tuple[str, int]] = set()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.part, self.plan)

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.part).forward(self.part, *args, **kwargs)

    def _can_run(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> bool:
        config, inputs = getattr(self.part, "config", None), list(tensors.values())
        return (
            len({each.shape[:1] for each in inputs}) == 1
            and all(each.is_cpu and each.ndim and each.numel() for each in inputs)
            and not (torch.is_grad_enabled() and any(each.requires_grad for each in inputs))
            and inputs[0].dtype == next(self.part.parameters()).dtype == torch.float32
            and not (self.plan.is_any_size and inputs[0].shape[-2:].numel() > _MAX_FREE_PIXELS)
            and all(isinstance(each, bool | str) for each in options.values())
            and not any(options.get(name, getattr(config, name, False)) for name in _INSIDES)
            and not any(map(has_hooks, self.part.children()))
            and not torch.compiler.is_compiling()
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(type(self.part).forward).bind(None, *args, **kwargs).arguments
        given = {name: value for name, value in (given.pop("kwargs", {}) | given).items() if value is not None}
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        options = {name: value for name, value in given.items() if name not in tensors}
        if not self._can_run(tensors, options):
            return self._plain(*args, **kwargs)
        wants_dict = True
        if hasattr(self.part, "config"):
            wants_dict, options["return_dict"] = options.get("return_dict", self.part.config.return_dict), True  # type: ignore[union-attr]
        end = -2 if self.plan.is_any_size else None
        kind = repr(
            [sorted(options.items()), *((name, v.ndim, v.shape[1:end], v.dtype) for name, v in tensors.items())]
        )
        with self.lock:
            if kind not in self.graphs and len(self.graphs) < _MAX_GRAPHS:
                self.graphs[kind] = self._checked_graph(kind, tensors, options)
                release_memory()
            if (graph := self.graphs.get(kind)) is None:
                return self._plain(*args, **kwargs)
            self._check_ids(tensors, options)
            values = graph(list(tensors.values()))
        if graph.output_class is Tensor:
            return values[0]
        output = graph.output_class(**dict(zip(graph.output_names, values, strict=True)))
        return output if wants_dict else output.to_tuple()

    def _check_ids(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> None:
        """A graph takes any camera's number. The module refuses those that it lacks, so it sees each one once."""
        for name, ids in tensors.items():
            for row, number in enumerate(ids.tolist() if ids.ndim == 1 else ()):
                if (name, number) not in self.valid_ids:
                    self._plain(**{name: value[[row]] for name, value in tensors.items()}, **options)
                    self.valid_ids.add((name, number))

    @torch.inference_mode(False)
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _checked_graph(self, kind: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> _Graph | None:
        def forward(*inputs: Tensor) -> Any:
            return self._plain(**dict(zip(tensors, inputs, strict=True)), **options)

        def flat(output: Any) -> tuple[Tensor, ...]:
            return (output,) if isinstance(output, Tensor) else output.to_tuple()

        example = {name: value[:1].clone() for name, value in tensors.items()}
        expected = forward(*example.values())  # outside the `try`, as it also refuses bad input
        try:
            request = self._request(kind, Call(self.part, lambda *inputs: flat(forward(*inputs))), example)
            graph = _Graph(request, type(expected), [] if isinstance(expected, Tensor) else list(expected))
            pairs = list(zip(graph([*example.values()]), flat(expected), strict=True))
            # Rounding changes which patches merge, so single tokens may then differ widely. The pooled output is last.
            reason = difference(pairs[-1:] if self.plan.merging else pairs, self.plan.is_lossy)
        except Exception as error:  # the converter has no error class of its own
            reason = " ".join(str(error).split())[-200:]
        if reason:
            logger.warning(f"OpenVINO is not used for this {type(self.part).__name__}, which runs as it is: {reason}.")
        return None if reason else graph

    def _request(self, kind: str, call: Call, example: dict[str, Tensor]) -> Any:
        ov, plan = import_silently("openvino"), self.plan

        def build() -> dict[str, Any]:
            logger.info(f"Building an OpenVINO engine for {type(self.part).__name__}. It is kept for the next start.")
            graph = traced(call, [*example.values()], plan.is_any_size)
            samples = [
                calibration_inputs(example, image, plan.is_any_size, **self.part._calibration_ids(index))  # type: ignore[operator]
                for index, image in enumerate(plan.calibration)
            ]
            return as_arrays(quantized(graph, samples, int8_overflows()) if samples else graph)

        key = self.part, kind, plan.is_any_size, plan.merging, int8_overflows(), *plan.calibration
        arrays = cached(build, ("openvino", "nncf"), *key)
        (weights,) = paged([torch.from_numpy(arrays.pop("weights"))])  # the engine reads them once, to repack them
        self.weights.append(weights)
        graph = core().read_model(arrays["graph"].tobytes(), ov.Tensor(weights.numpy(), shared_memory=True))
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # two processes would pin their threads to the same cores
            **({} if plan.is_lossy else {"INFERENCE_PRECISION_HINT": "f32"}),
        }
        return core().compile_model(graph, "CPU", settings).create_infer_request()
