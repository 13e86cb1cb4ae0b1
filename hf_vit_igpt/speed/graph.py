"""Writing an ONNX graph node by node. That takes a second for ViT-B, where tracing and exporting take a minute."""

from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from ..convert.runtime import onnxruntime
from .cache import Arrays

# ONNX Runtime's operators that the ONNX standard lacks.
_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = {
    "FastGelu",
    "FusedMatMul",
    "GroupQueryAttention",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MultiHeadAttention",
    "QuickGelu",
}
_MAX_INLINE_BYTES = 2**16  # larger weights are passed beside the graph, because a protobuf ends at 2 GB

# The name of a value in the graph, a constant, or None for an optional input that is left out.
Operand = str | Tensor | np.ndarray | list[int] | int | float | None


class Graph:
    """Values are known by their names: `input` and `node` return names, and `node` takes them as operands."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[str] = []
        self.constants: Arrays = {}

    def input(self, name: str, dtype: type, shape: list[str | int]) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        (output,) = self.multi_output_node(1, operator, *operands, **attributes)
        return output

    def multi_output_node(self, count: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [self._operand_name(operand) for operand in operands]
        outputs = [f"{operator}{len(self.nodes)}_{index}" for index in range(count)]
        domain = _CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else None
        self.nodes.append(helper.make_node(operator, inputs, outputs, name=outputs[0], domain=domain, **attributes))
        return outputs

    def _operand_name(self, operand: Operand) -> str:
        if operand is None:
            return ""
        if isinstance(operand, str):
            return operand
        name = f"constant{len(self.constants)}"
        self.constants[name] = torch.as_tensor(operand).detach().contiguous().numpy()
        return name

    def serialize(self) -> Arrays:
        """Return the large weights by name, and under `graph` the bytes of the model that refers to them."""
        arrays = {}
        initializers = []
        for name, value in self.constants.items():
            if value.nbytes > _MAX_INLINE_BYTES:
                arrays[name] = value
                initializers.append(_external_initializer(name, value))
            else:
                initializers.append(numpy_helper.from_array(value, name))
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        model = helper.make_model(
            helper.make_graph(self.nodes, "blocks", self.inputs, outputs, initializers),
            opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
            ir_version=11,
        )
        arrays["graph"] = np.frombuffer(model.SerializeToString(), np.uint8)
        return arrays


def _external_initializer(name: str, value: np.ndarray) -> TensorProto:
    """Declare a weight whose values `start_session` passes from memory."""
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    initializer = TensorProto(name=name, data_type=element_type, dims=value.shape, data_location=TensorProto.EXTERNAL)
    initializer.external_data.add(key="location", value="memory")
    return initializer


def start_session(arrays: Arrays, num_threads: int) -> onnxruntime.InferenceSession:
    """Load what `Graph.serialize` returned."""
    names = [name for name in arrays if name != "graph"]
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(arrays[name]) for name in names]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    # Idle threads would go on spinning after a call, on the cores that PyTorch needs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_external_initializers(names, weights)
    return onnxruntime.InferenceSession(arrays["graph"].tobytes(), options, providers=["CPUExecutionProvider"])
