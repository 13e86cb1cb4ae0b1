"""`optimize` and its engines: ONNX Runtime and OpenVINO on a CPU, PyTorch for bf16 and accelerators.

Start at `optimizing.py`. It turns a mode into techniques (`techniques.py`), gives the model the engines that
implement them (`engines.py`), and compares the result with the plain model (`guarding.py`). Where several engines can
run a part, `race.py` times them. A ViT starts at `vit_engine.py`, and any other family at `fastest_forward.py`.
"""
