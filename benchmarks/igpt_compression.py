"""The bits per dimension of a full-colour iGPT, beside the sizes of PNG and lossless WebP files.

python benchmarks/igpt_compression.py MODEL IMAGE...

Each image is scored at its own size. The codecs run at their highest effort, and their files include headers.
"""

import argparse
import io
from pathlib import Path

import numpy as np

from hf_vit_igpt import Predictor

CODECS = {"PNG": {"optimize": True}, "WebP": {"lossless": True, "quality": 100, "method": 6, "exact": True}}


def file_bits(image, codec):
    file = io.BytesIO()
    image.save(file, codec, **CODECS[codec])
    return 8 * file.tell()


def print_row(name, values):
    print(f"| {name} | {' | '.join(f'{value:.2f}' for value in values)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("images", nargs="+", type=Path)
    options = parser.parse_args()
    predictor = Predictor(options.model)
    processor = predictor.processor
    if processor.do_resize:
        parser.error("this model resizes images, so its likelihoods do not compare with the sizes of their files")

    print(f"| Image | iGPT | {' | '.join(CODECS)} |\n{'|---' * (2 + len(CODECS))}|")
    rows = []
    counts = []
    for file in options.images:
        pixels = processor.read(file)
        codec_bits = [file_bits(processor.to_pil(pixels), codec) / pixels.numel() for codec in CODECS]
        rows.append([predictor(file).bits_per_dim, *codec_bits])
        counts.append(pixels.numel())
        print_row(file.stem, rows[-1])
    print_row("All pixels", np.average(rows, axis=0, weights=counts))


if __name__ == "__main__":
    main()
