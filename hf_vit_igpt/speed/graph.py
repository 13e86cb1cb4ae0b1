"""Writing an ONNX graph node by node. That takes a second for ViT-B, where tracing and exporting take a minute."""

from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from ..convert.runtime import onnxruntime

_RUNTIMES_OWN = "com.microsoft"
_RUNTIMES_OWN_OPERATORS = {
    "FastGelu",
    "FusedMatMul",
    "GroupQueryAttention",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MultiHeadAttention",
    "QuickGelu",
}
_LARGEST_INLINE_BYTES = 1 << 16  # larger weights bypass the file format, which ends at 2 GB

# The name of a value in the graph, a constant, or None for an optional input that is left out.
Operand = str | Tensor | np.ndarray | list[int] | int | float | None


class Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def input(self, name: str, dtype: type, shape: list[str | int]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def _name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        name = f"constant{len(self.constants)}"
        self.constants[name] = torch.as_tensor(operand).detach().contiguous().numpy()
        return name

    def several(self, count: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        outputs = [f"{operator}{len(self.nodes)}_{index}" for index in range(count)]
        domain = _RUNTIMES_OWN if operator in _RUNTIMES_OWN_OPERATORS else None
        inputs = [self._name(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def arrays(self, outputs: list[str]) -> dict[str, np.ndarray]:
        """The large weights, and the bytes of the `graph` that names them."""
        large = {name: value for name, value in self.constants.items() if value.nbytes > _LARGEST_INLINE_BYTES}
        tensors = [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name not in large]
        for name, value in large.items():
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            tensors.append(TensorProto(name=name, data_type=kind, dims=value.shape, data_location=TensorProto.EXTERNAL))
            tensors[-1].external_data.add(key="location", value="memory")
        described = [helper.make_empty_tensor_value_info(name) for name in outputs]
        model = helper.make_model(
            helper.make_graph(self.nodes, "blocks", self.inputs, described, tensors),
            opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(_RUNTIMES_OWN, 1)],
            ir_version=11,
        )
        return large | {"graph": np.frombuffer(model.SerializeToString(), np.uint8)}


def start_session(arrays: dict[str, np.ndarray], num_threads: int) -> Any:
    large = {name: onnxruntime.OrtValue.ortvalue_from_numpy(value) for name, value in arrays.items() if name != "graph"}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    # Idle threads would go on spinning after a call, on the cores that PyTorch needs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_external_initializers(list(large), list(large.values()))
    return onnxruntime.InferenceSession(arrays["graph"].tobytes(), options, providers=["CPUExecutionProvider"])
