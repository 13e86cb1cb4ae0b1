"""`optimize` and its back ends: ONNX Runtime and OpenVINO on a CPU, PyTorch for bf16 and accelerators."""
