"""Running an ONNX graph of `graph.py` in OpenVINO."""

from queue import SimpleQueue
from threading import Lock
from typing import Any

import numpy as np
import onnx
import torch

from ..convert.to_openvino import get_core, import_without_telemetry
from .cache import Arrays
from .memory import memory_mapped_copies, release_memory

# A graph for one shape is about a fifth faster than one for any shape, and each holds a copy of the weights.
_MAX_FIXED_SHAPES = 2


def compile_graph(graph: Any, num_threads: int, allows_bf16: bool, num_streams: int = 1) -> Any:
    """Each stream serves one call at a time, with `num_threads` of its own."""
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": num_streams,
        "INFERENCE_NUM_THREADS": num_streams * num_threads,
        "ENABLE_CPU_PINNING": False,  # two processes would pin their threads to the same cores
    }
    if not allows_bf16:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    return get_core().compile_model(graph, "CPU", settings)


class OpenVinoSession:
    """Has the `run` of ONNX Runtime's session. `num_workers` threads can call that at once."""

    def __init__(self, arrays: Arrays, num_threads: int, num_workers: int, allows_bf16: bool) -> None:
        self.num_threads = num_threads
        self.num_workers = num_workers
        self.allows_bf16 = allows_bf16
        names = [name for name in arrays if name != "graph"]
        # OpenVINO reads the weights only to repack them, and does not keep them alive.
        weights = memory_mapped_copies([torch.from_numpy(arrays[name]) for name in names])
        self.weights = {name: weight.numpy() for name, weight in zip(names, weights, strict=True)}
        self.graph = _read_graph(arrays["graph"].tobytes(), self.weights)
        self.lock = Lock()
        self.idle_requests: dict[tuple | None, SimpleQueue] = {}  # by the inputs' shapes; None for any

    def run(self, output_names: None, inputs: Arrays) -> list[np.ndarray]:
        requests = self._get_requests(inputs)
        request = requests.get()
        try:
            return list(request.infer(inputs).to_tuple())
        finally:
            requests.put(request)

    def _get_requests(self, inputs: Arrays) -> SimpleQueue:
        shapes: tuple | None = tuple((name, array.shape) for name, array in inputs.items())
        with self.lock:
            if shapes not in self.idle_requests and len(self.idle_requests) >= _MAX_FIXED_SHAPES:
                shapes = None
            if shapes not in self.idle_requests:
                self.idle_requests[shapes] = self._compile(shapes)
            return self.idle_requests[shapes]

    def _compile(self, shapes: tuple | None) -> SimpleQueue:
        graph = self.graph.clone()
        if shapes is not None:
            graph.reshape({name: list(shape) for name, shape in shapes})
        compiled = compile_graph(graph, self.num_threads, self.allows_bf16, num_streams=self.num_workers)
        requests: SimpleQueue = SimpleQueue()
        for _ in range(self.num_workers):
            requests.put(compiled.create_infer_request())
        release_memory()
        return requests


def _read_graph(serialized: bytes, weights: Arrays) -> Any:
    """OpenVINO reads external weights only from files. So it reads them as inputs, which then become constants."""
    model = onnx.load_from_string(serialized)
    for initializer in list(model.graph.initializer):
        if initializer.name in weights:
            declaration = onnx.helper.make_tensor_value_info(initializer.name, initializer.data_type, initializer.dims)
            model.graph.input.append(declaration)
            model.graph.initializer.remove(initializer)
    graph = get_core().read_model(model.SerializeToString())
    openvino = import_without_telemetry("openvino")
    for parameter in graph.get_parameters():
        weight = weights.get(parameter.get_friendly_name())
        if weight is not None:
            constant = openvino.op.Constant(weight, shared_memory=True)
            parameter.output(0).replace(constant.output(0))
            graph.remove_parameter(parameter)
    return graph
