"""`optimize` and its back ends: ONNX Runtime on a CPU, PyTorch for bf16 and accelerators."""
