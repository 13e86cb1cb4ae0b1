"""Training batches from files on one core: our loader beside timm's, each with random crops and flips.

python benchmarks/feeding.py FOLDER

FOLDER's photos are saved again as JPEG files, at each size. Both sides resize bilinearly and give normalised floats.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from timing import make_parser, print_table, time_contenders
from timm.data import create_dataset, create_loader

from hf_vit_igpt import PatchViTConfig, PatchViTImageProcessor, load_images
from hf_vit_igpt.data.augmentation import Augmentation
from hf_vit_igpt.data.files import expand_images
from hf_vit_igpt.tasks.classification.data import ClassificationData
from hf_vit_igpt.training.batches import EpochSampler

BATCH_SIZE = 16
MIN_AREA = 0.35
# The files' size, the side that is trained on, and the number of files.
WORKLOADS = (((4000, 3000), 224, 16), ((1728, 1152), 224, 64), ((500, 375), 224, 256), ((32, 32), 32, 2048))


def set_up_ours(folder, side):
    config = PatchViTConfig(id2label={0: "0", 1: "1"}, image_size=side)
    augmentation = Augmentation(min_crop_area=MIN_AREA, horizontal_flip=0.5)
    task_data = ClassificationData(config, PatchViTImageProcessor(side), augmentation)
    rows = task_data.rows(load_images(folder, validation_fraction=0)["train"])
    loader = torch.utils.data.DataLoader(rows, BATCH_SIZE, sampler=EpochSampler(rows, 0), collate_fn=task_data.collate)
    return lambda _: sum(len(batch["labels"]) for batch in loader)


def set_up_timm(folder, side):
    augmentation = {"scale": (MIN_AREA, 1), "hflip": 0.5, "color_jitter": 0, "interpolation": "bilinear"}
    one_process = {"num_workers": 0, "persistent_workers": False, "use_prefetcher": False}
    loader = create_loader(
        create_dataset("", folder), side, BATCH_SIZE, is_training=True, **augmentation, **one_process
    )
    return lambda _: sum(len(labels) for _, labels in loader)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    photos = expand_images(options.folder)
    for size, side, count in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            for index in range(count):
                file = Path(folder, str(index % 2), f"{index}.jpg")
                file.parent.mkdir(exist_ok=True)
                Image.open(photos[index % len(photos)]).convert("RGB").resize(size).save(file, quality=90)
            contenders = {"timm": partial(set_up_timm, folder, side), "ours": partial(set_up_ours, folder, side)}
            for _, results in time_contenders(contenders, [None], options.rounds):
                speed = {"images_a_second": lambda _, result: f"{result.output / result.median:.0f}"}
                print_table("{}x{}".format(*size), results, "timm", **speed)


if __name__ == "__main__":
    main()
