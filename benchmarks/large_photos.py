"""A folder of 12-megapixel JPEGs through ViT-B/16: `predict` beside the stock pipeline.

python benchmarks/large_photos.py FOLDER

FOLDER's photos are enlarged to 4000x3000, and given grain so that they weigh what a camera's files do.
Each round loads the model anew.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import make_parser, print_hardware, print_table, time_contenders
from transformers import pipeline

from hf_vit_igpt import Predictor
from hf_vit_igpt.data.files import expand_images
from hf_vit_igpt.hub.loading import resolve_model_path

MODEL = "google/vit-base-patch16-224"
SIZE = 4000, 3000


def enlarge(files, folder):
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*SIZE[::-1], 3), dtype=np.uint8))
    for index, file in enumerate(files):
        image = Image.open(file).convert("RGB").resize(SIZE, Image.Resampling.BILINEAR)
        Image.blend(image, grain, 0.08).save(folder / f"{index:04d}.jpg", quality=90)
    return sorted(folder.iterdir())


def set_up_stock(model):
    def run(files):
        classify = pipeline("image-classification", model, device="cpu")
        return [best["label"] for (best,) in classify([str(file) for file in files], batch_size=8, top_k=1)]

    return run


def set_up_ours(model, mode):
    return lambda files: [result.label for result in Predictor(model, optimize=mode).stream(files)]


def main():
    parser = make_parser(__doc__, rounds=3)
    parser.add_argument("folder")
    parser.add_argument("--num_images", type=int, default=64)
    options = parser.parse_args()
    print_hardware()
    model = resolve_model_path(f"{MODEL}@main")  # a local folder, so that no round waits for the Hub
    contenders = {
        "pipeline": partial(set_up_stock, model),
        "predict --optimize fast": partial(set_up_ours, model, "fast"),
    }
    with tempfile.TemporaryDirectory() as folder:
        files = enlarge(expand_images([options.folder])[: options.num_images], Path(folder))
        megabytes = sum(file.stat().st_size for file in files) / len(files) / 1e6
        for _, results in time_contenders(contenders, [files], options.rounds):
            expected = np.array(results["pipeline"].output)
            print_table(
                f"{len(files)} photos of {megabytes:.1f} MB",
                results,
                "pipeline",
                same_label=lambda _, result, labels=expected: f"{(labels == result.output).sum()} of {len(labels)}",
            )


if __name__ == "__main__":
    main()
