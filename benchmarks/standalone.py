"""An exported classifier's `predict.py` beside `hf-vit-igpt predict`: agreement on 100 photos, start-up and memory.

python benchmarks/standalone.py CLASSIFIER FOLDER PYTHON

PYTHON is the interpreter of an environment with NumPy, Pillow, onnxruntime and openvino, and no PyTorch.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

# In a small process of its own, since a child's peak memory starts from its parent's.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def run(*command):
    began = time.perf_counter()
    *lines, megabytes = subprocess.check_output([sys.executable, "-c", MEASURE, *command]).splitlines()
    return [json.loads(line) for line in lines], time.perf_counter() - began, int(megabytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "folder", "python"):
        parser.add_argument(name)
    options = parser.parse_args()
    files = [file for file in sorted(Path(options.folder).rglob("*")) if file.suffix.lower() in (".jpg", ".jpeg")]
    stride = max(1, len(files) // 100)
    files = files[::stride][:100]
    ours = [sys.executable, "-m", "hf_vit_igpt"]
    with TemporaryDirectory() as root:
        commands = {"hf-vit-igpt": [*ours, "predict", options.model]}
        for target in ("onnx", "openvino"):
            for name, flags in ((target, []), (f"{target}-int8", ["--calibration_data", options.folder])):
                run(*ours, "convert", options.model, "--to", target, "--output_dir", f"{root}/{name}", *flags)
                commands[name] = [options.python, f"{root}/{name}/predict.py"]
        expected = None
        for name, command in commands.items():
            found, seconds, _ = run(*command, *files)
            if expected is None:  # the first command is our own `predict`
                expected = found
            pairs = list(zip(found, expected, strict=True))
            _, start, megabytes = run(*command, files[0])
            print(
                f"{name}: one photo in {start:.1f} s and {megabytes} MB; {len(files)} in {seconds:.1f} s, with",
                f"{sum(one['label'] == other['label'] for one, other in pairs)} labels the same, and scores within",
                f"{max(abs(one['score'] - other['score']) for one, other in pairs):.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
