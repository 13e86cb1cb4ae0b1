"""Any module's `forward`, run by the fastest engine. That is chosen for each call signature, when it is first seen."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from ..convert.to_openvino import has_openvino
from .guarding import describe_error, describe_mismatch, has_hooks
from .memory import release_memory
from .race import PLAIN, TORCH_BF16, pick_fastest
from .techniques import Techniques
from .traced_graph import Function, TracedModule

logger = logging.getLogger(__name__)

_MAX_SIGNATURES = 3  # each engine holds a copy of the weights
_MAX_PIXELS = 2048**2  # a graph for any size checks no limits, so larger images go to the model's own code
_MAX_RACED_IMAGES = 8
_MAX_RACED_VALUES = 2**18
_INTERMEDIATE_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True, kw_only=True)
class ForwardOptions:
    techniques: Techniques
    calibration: Sequence[Tensor]  # for int8: the `pixel_values` of one image each
    is_any_size: bool  # the module's code has no branch or constant that depends on the image's size


@dataclass(frozen=True)
class _Engine:
    function: Function
    output_class: type  # `Tensor`, `tuple` or a `ModelOutput`
    output_names: list[str]

    def __call__(self, inputs: Sequence[Tensor], return_dict: bool) -> Any:
        outputs = self.function(*inputs)
        if self.output_class is Tensor:
            return outputs[0]
        if self.output_class is tuple or not return_dict:
            return outputs
        return self.output_class(**dict(zip(self.output_names, outputs, strict=True)))


def _named_outputs(output: Any) -> dict[str, Tensor]:
    if isinstance(output, Tensor):
        return {"output": output}
    if isinstance(output, tuple):
        return {str(index): tensor for index, tensor in enumerate(output)}
    return dict(output)


def _in_bf16(function: Function) -> Function:
    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16)
    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.float() if output.is_floating_point() else output for output in function(*inputs))

    return run


class FastestForward:
    """Replaces `module.forward` on a CPU. The module's own method still serves the calls that an engine cannot."""

    def __init__(self, module: Any, options: ForwardOptions) -> None:
        self.module = module
        self.options = options
        self.lock = RLock()
        self.engines: dict[str, _Engine | None] = {}  # by signature; None where the module's own method is the best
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
            if signature not in self.engines and len(self.engines) < _MAX_SIGNATURES:
                self.engines[signature] = self._build_fastest_engine(signature, tensors, flags)
                release_memory()
            engine = self.engines.get(signature)
            if engine is not None:
                self._check_ids(tensors, flags)
                return engine(list(tensors.values()), return_dict)
        return self._plain_forward(*args, **kwargs)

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
    def _build_fastest_engine(
        self, signature: str, tensors: dict[str, Tensor], flags: dict[str, Any]
    ) -> _Engine | None:
        """Return None if the module's own method is the fastest, or if the engine fails its check."""
        module_name = type(self.module).__name__
        values_per_image = next(iter(tensors.values()))[0].numel()
        num_images = min(_MAX_RACED_IMAGES, max(1, _MAX_RACED_VALUES // values_per_image))
        example = {name: tensor[:num_images].clone() for name, tensor in tensors.items()}
        plain_output = self._plain_forward(**example, **flags)  # outside any `try`, as it also refuses bad input
        expected = _named_outputs(plain_output)

        def plain(*inputs: Tensor) -> tuple[Tensor, ...]:
            output = self._plain_forward(**dict(zip(example, inputs, strict=True)), **flags)
            return tuple(_named_outputs(output).values())

        traced = TracedModule(self.module, plain, example, signature, self.options.is_any_size)
        builders = self._list_builders(plain, traced)

        @cache
        def build_checked(name: str, num_threads: int) -> Function | None:
            try:
                function = builders[name](num_threads)
                found = dict(zip(expected, function(*example.values()), strict=True))
                problem = describe_mismatch(found, expected, self.options.techniques.is_lossy)
            except Exception as error:  # the converter has no error class of its own
                problem = describe_error(error)
            if problem is not None:
                logger.warning(f"{name} is not used for this {module_name}: {problem}.")
                return None
            return function

        def prepare(name: str) -> Callable[[], object] | None:
            function = plain if name == PLAIN else build_checked(name, 1)
            return None if function is None else partial(function, *example.values())

        winner = pick_fastest({name: partial(prepare, name) for name in builders}, [repr(self.module), signature])
        logger.info(f"The {module_name} runs in {winner}.")
        function = None if winner == PLAIN else build_checked(winner, torch.get_num_threads())
        return None if function is None else _Engine(function, type(plain_output), output_names=list(expected))

    def _list_builders(self, plain: Function, traced: TracedModule) -> dict[str, Callable[[int], Function]]:
        """The engines that the techniques allow, from the most exact to the least. Each takes a number of threads."""
        techniques = self.options.techniques
        calibration = self.options.calibration
        in_int8 = {"OpenVINO in static int8": partial(traced.compile, allows_bf16=True, calibration=calibration)}
        if techniques.are_named and calibration:
            return dict(in_int8)
        builders: dict[str, Callable[[int], Function]] = {PLAIN: lambda _: plain}
        if has_openvino():
            precision = "bf16" if techniques.bf16 else "float32"
            builders[f"OpenVINO in {precision}"] = partial(traced.compile, allows_bf16=techniques.bf16)
        if techniques.bf16:
            builders[TORCH_BF16] = lambda _: _in_bf16(plain)
        if calibration:
            builders.update(in_int8)
        return builders
