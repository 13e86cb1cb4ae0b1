"""Time and peak memory of `inspect` on 10,000 and on 100,000 images.

python benchmarks/inspect_scaling.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

NUM_CLASSES = 20
COPY_EVERY = 100
# Timed from after the imports, whose fixed cost would flatter the ratio.
CHILD = """
import json, resource, sys, time
from hf_vit_igpt import inspect_data
before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
found = inspect_data(sys.argv[1])
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"seconds": seconds, "peak_mb": peak / 1024, "added_mb": (peak - before) / 1024,
                  "duplicates": len(found.duplicates)}))
"""


def write_images(root: Path, count: int) -> None:
    """One in a hundred has a smaller copy."""
    random = np.random.default_rng(0)
    for index in range(count):
        folder = root / f"class {index % NUM_CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (12, 12, 3), dtype=np.uint8)).resize((64, 64))
        image.save(folder / f"{index}.jpg")
        if index % COPY_EVERY == 0:
            image.resize((48, 48)).save(folder / f"copy{index}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs=2, default=[10_000, 100_000])
    results = []
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            write_images(Path(folder), count)
            results.append(json.loads(subprocess.check_output([sys.executable, "-c", CHILD, folder])))
        print(json.dumps({"images": count, "planted": count // COPY_EVERY, **results[-1]}))
    print(json.dumps({f"{name}_ratio": results[1][name] / results[0][name] for name in ("seconds", "peak_mb")}))


if __name__ == "__main__":
    main()
