"""Fine-tuning ViT-B/16, from JPEG files to the optimiser's step: VisionTrainer beside the stock ViT and Trainer.

python benchmarks/vit_training.py FOLDER

FOLDER holds labelled photos. Both sides crop at random and mirror. A round is one call of `train`.
"""

import tempfile
from functools import partial

import torch
import transformers as hf
from limits import block_operations, measure_limits
from timing import make_parser, print_hardware, print_table, time_contenders
from torchvision.transforms import v2

import hf_vit_igpt as package
from hf_vit_igpt.hardware import has_fast_bf16

MODEL = "google/vit-base-patch16-224"
BATCH_SIZE = 8
NUM_STEPS = 3
SETTINGS = {"per_device_train_batch_size": BATCH_SIZE, "max_steps": NUM_STEPS, "save_strategy": "no", "use_cpu": True}


def load_labelled(folder):
    data = package.load_images(folder, validation_fraction=0)["train"]
    return data, dict(enumerate(data.features["label"].names))


def make_stock_trainer(folder, **settings):
    data, names = load_labelled(folder)
    crop = [v2.RandomResizedCrop(224, (0.7, 1)), v2.RandomHorizontalFlip()]
    transform = v2.Compose([v2.RGB(), *crop, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.5])])
    data.set_transform(lambda rows: {"pixel_values": [*map(transform, rows["image"])], "labels": rows["label"]})
    model = hf.ViTForImageClassification.from_pretrained(MODEL, id2label=names, ignore_mismatched_sizes=True)
    return hf.Trainer(model, hf.TrainingArguments(**settings, remove_unused_columns=False), train_dataset=data)


def make_our_trainer(folder, **settings):
    data, names = load_labelled(folder)
    return package.VisionTrainer(
        package.PatchViTForImageClassification.from_pretrained(MODEL, id2label=names),
        package.VisionTrainingArguments(**settings, min_crop_area=0.7, horizontal_flip=0.5),
        train_dataset=data,
        processing_class=package.PatchViTImageProcessor.from_pretrained(MODEL),
    )


def set_up(build, folder, **settings):
    trainer = build(folder, **settings, **SETTINGS, disable_tqdm=True)
    trainer.remove_callback(hf.PrinterCallback)
    return lambda _: trainer.train().training_loss


def main():
    parser = make_parser(__doc__, rounds=3)
    parser.add_argument("folder")
    options = parser.parse_args()
    print_hardware()
    limits = measure_limits()
    work = 3 * NUM_STEPS * BATCH_SIZE * block_operations(package.PatchViTConfig.from_pretrained(MODEL), 197)
    precisions = ["float32", "bf16"] if has_fast_bf16(on_cpu=True) else ["float32"]
    for precision in precisions:
        with tempfile.TemporaryDirectory() as output_dir:
            setup = partial(set_up, folder=options.folder, output_dir=output_dir, bf16=precision == "bf16")
            contenders = {"transformers": partial(setup, make_stock_trainer), "ours": partial(setup, make_our_trainer)}
            for _, results in time_contenders(contenders, [None], options.rounds):
                print_table(
                    f"{NUM_STEPS} steps of {BATCH_SIZE} photos in {precision}",
                    results,
                    "transformers",
                    fraction_of_limit=lambda _, result, limit=limits[precision]: f"{work / result.median / limit:.0%}",
                )


if __name__ == "__main__":
    main()
