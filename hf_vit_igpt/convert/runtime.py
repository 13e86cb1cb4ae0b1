"""ONNX Runtime, imported with its telemetry off: a user who scores an image has not agreed to report it."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read once, as the library loads

import onnxruntime

__all__ = ["onnxruntime"]
