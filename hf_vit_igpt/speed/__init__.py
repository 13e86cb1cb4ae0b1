"""`optimize` and its back ends: ONNX Runtime on a processor, PyTorch for bf16 and accelerators."""
