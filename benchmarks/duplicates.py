"""Missed and false copies of the duplicate search, and its time.

python benchmarks/duplicates.py DATA [DATA ...]

Edited copies of some of each dataset's images are added to it. `other_near_copies` counts the dataset's own images
that were joined to another one with different pixels; `hf-vit-igpt inspect` shows which they are.
"""

import argparse
import io
import json
import tempfile
import time
from collections import Counter

import huggingface_hub.constants
import numpy as np
from datasets import Dataset, concatenate_datasets
from datasets import Image as ImageFeature
from PIL import Image, ImageEnhance

from hf_vit_igpt import load_images
from hf_vit_igpt.data.duplicate_search import find_duplicates
from hf_vit_igpt.data.rows import without_decoding
from hf_vit_igpt.models.images import read_image, to_pil

COPIES_PER_EDIT = 10


def encode(image: Image.Image, file_format: str = "BMP", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def scale(image: Image.Image, factor: float, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
    return image.resize((max(16, round(image.width * factor)), max(16, round(image.height * factor))), resample)


def brighten(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


def crop(image: Image.Image, fraction: float) -> Image.Image:
    return image.crop((round(fraction * image.width), round(fraction * image.height), *image.size))


EDITS = {
    "half size": lambda image: encode(scale(image, 0.5)),
    "1.5 times the size": lambda image: encode(scale(image, 1.5)),
    "JPEG 75": lambda image: encode(image, "JPEG", quality=75),
    "JPEG 30": lambda image: encode(image, "JPEG", quality=30),
    "brighter": lambda image: encode(brighten(image, 1.3)),
    "darker": lambda image: encode(brighten(image, 0.7)),
    "smaller, brighter, JPEG 70": lambda image: encode(brighten(scale(image, 0.6), 1.15), "JPEG", quality=70),
    "cropped by 2%": lambda image: encode(crop(image, 0.02)),
    "nearest neighbour": lambda image: encode(scale(image, 0.75, Image.Resampling.NEAREST)),
}


def measure(data: str, max_images: int) -> dict:
    splits = load_images(data, validation_fraction=0, target="images")
    images = without_decoding(concatenate_datasets([split.select_columns("image") for split in splits.values()]))
    images = images.select(range(min(max_images, len(images))))
    edits = list(EDITS) * COPIES_PER_EDIT
    rows = np.resize(np.random.default_rng(0).permutation(len(images)), len(edits)).tolist()
    files = [EDITS[edit](to_pil(read_image(images[row]["image"]))) for edit, row in zip(edits, rows, strict=True)]
    copies = Dataset.from_dict({"image": files}).cast_column("image", ImageFeature())

    started = time.process_time()
    duplicates = find_duplicates([images, copies])
    seconds = time.process_time() - started

    own_groups, copy_groups = np.split(duplicates.groups, [len(images)])
    num_distinct = len(np.unique(duplicates.pixel_hashes[: len(images)]))
    return {
        "data": data,
        "images": len(images),
        "cpu_seconds": round(seconds, 1),
        "missed": Counter(np.array(edits)[own_groups[rows] != copy_groups].tolist()),
        "exact_copies": len(images) - num_distinct,
        "other_near_copies": num_distinct - len(np.unique(own_groups)),
        "largest_group": int(np.bincount(own_groups).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--max_images", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        huggingface_hub.constants.HF_ASSETS_CACHE = empty_cache
        for data in args.data:
            print(json.dumps(measure(data, args.max_images)), flush=True)


if __name__ == "__main__":
    main()
