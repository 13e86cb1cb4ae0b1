"""The peak memory of segmenting one large scan: `predict`, with its two files, beside transformers' pipeline.

python benchmarks/segmentation_memory.py MODEL IMAGE

IMAGE is repeated to fill a square JPEG of each side. Every measurement has a process of its own, and counts the
memory above the peak of the same work on IMAGE itself, so that the libraries and the weights are left out.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from timing import make_parser, peak_megabytes, print_hardware, run_in_subprocess
from transformers import pipeline

from hf_vit_igpt.api.predict import predict


def write_mosaic(source, side, target):
    pixels = np.asarray(Image.open(source).convert("RGB"))
    padding = [(0, max(0, side - length)) for length in pixels.shape[:2]]
    Image.fromarray(np.pad(pixels, [*padding, (0, 0)], "wrap")[:side, :side]).save(target, quality=90)


def run_predict(model, file, folder):
    list(predict(model, [str(file)], output_dir=str(folder / "predictions"), device="cpu"))


def run_pipeline(model, file, folder):
    pipeline("image-segmentation", model, device="cpu")(str(file))


def added_megabytes(run, model, small, large, folder):
    run(model, small, folder)
    before = peak_megabytes()
    run(model, large, folder)
    return peak_megabytes() - before


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--sides", type=int, nargs="+", default=[3000, 6000])
    options = parser.parse_args()
    print_hardware()
    print("\n| Megapixels | `predict`, bytes a pixel | Pipeline, bytes a pixel | Ratio |\n|---|---|---|---|")
    for side in options.sides:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            scan = folder / "scan.jpg"
            run_in_subprocess(write_mosaic, options.image, side, scan)
            ours, stock = (
                run_in_subprocess(added_megabytes, run, options.model, options.image, scan, folder) * 2**20 / side**2
                for run in (run_predict, run_pipeline)
            )
        print(f"| {side**2 / 1e6:.0f} | {ours:.1f} | {stock:.1f} | {ours / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
