"""32x32 images to the indices of 512 colours: our processor beside transformers'.

python benchmarks/tokenising.py DATA --palette PALETTE.npy

The palette has ImageGPT's form, with colours from -1 to 1.
"""

from functools import partial

import numpy as np
from timing import make_parser, print_hardware, print_table, time_contenders
from transformers import ImageGPTImageProcessor

from hf_vit_igpt import IGPTImageProcessor, load_images

NUM_IMAGES = 512


def set_up(processor_class, clusters, images):
    processor = processor_class(clusters=clusters, size={"height": 32, "width": 32})

    def run(size):
        batches = (images[start : start + size] for start in range(0, len(images), size))
        return np.concatenate([processor(batch, return_tensors="pt")["input_ids"].numpy() for batch in batches])

    return run


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--palette", required=True)
    options = parser.parse_args()
    print_hardware()
    images = load_images(options.data)["train"].shuffle(seed=0)[:NUM_IMAGES]["image"]
    images = [image.convert("RGB").resize((32, 32)) for image in images]
    clusters = np.load(options.palette)
    classes = {"transformers": ImageGPTImageProcessor, "ours": IGPTImageProcessor}
    contenders = {
        name: partial(set_up, processor_class, clusters.tolist(), images) for name, processor_class in classes.items()
    }
    for size, results in time_contenders(contenders, (8, 64), options.rounds):
        expected = results["transformers"].output
        print_table(
            f"{len(images)} images in batches of {size}",
            results,
            "transformers",
            tokens_that_differ=lambda _, result, ids=expected: f"{(result.output != ids).sum()} of {ids.size:,}",
        )


if __name__ == "__main__":
    main()
