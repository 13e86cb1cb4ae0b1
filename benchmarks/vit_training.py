"""Fine-tuning ViT-B/16, from JPEG files to the optimiser's step: VisionTrainer beside the stock ViT and Trainer.

python benchmarks/vit_training.py FOLDER

FOLDER holds labelled photos. Both sides crop at random and mirror. A turn is one call of `train`.
"""

import tempfile
from functools import partial

import torch
import transformers as hf
from limits import block_operations, measure_limits
from torchvision.transforms import v2
from turns import arguments, print_hardware, print_table, race

import hf_vit_igpt as package
from hf_vit_igpt.hardware import has_fast_bf16

MODEL = "google/vit-base-patch16-224"
BATCH_SIZE, NUM_STEPS = 8, 3
SETTINGS = {"per_device_train_batch_size": BATCH_SIZE, "max_steps": NUM_STEPS, "save_strategy": "no", "use_cpu": True}


def labelled(folder):
    data = package.load_images(folder, validation_fraction=0)["train"]
    return data, dict(enumerate(data.features["label"].names))


def stock(folder, **settings):
    data, names = labelled(folder)
    crop = [v2.RandomResizedCrop(224, (0.7, 1)), v2.RandomHorizontalFlip()]
    transform = v2.Compose([v2.RGB(), *crop, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.5])])
    data.set_transform(lambda rows: {"pixel_values": [*map(transform, rows["image"])], "labels": rows["label"]})
    model = hf.ViTForImageClassification.from_pretrained(MODEL, id2label=names, ignore_mismatched_sizes=True)
    return hf.Trainer(model, hf.TrainingArguments(**settings, remove_unused_columns=False), train_dataset=data)


def ours(folder, **settings):
    data, names = labelled(folder)
    return package.VisionTrainer(
        package.PatchViTForImageClassification.from_pretrained(MODEL, id2label=names),
        package.VisionTrainingArguments(**settings, min_crop_area=0.7, horizontal_flip=0.5),
        train_dataset=data,
        processing_class=package.PatchViTImageProcessor.from_pretrained(MODEL),
    )


def training(build, folder, **settings):
    trainer = build(folder, **settings, **SETTINGS, disable_tqdm=True)
    trainer.remove_callback(hf.PrinterCallback)
    return lambda _: trainer.train().training_loss


def main():
    parser = arguments(__doc__, turns=3)
    parser.add_argument("folder")
    options = parser.parse_args()
    print_hardware()
    limits = measure_limits()
    work = 3 * NUM_STEPS * BATCH_SIZE * block_operations(package.PatchViTConfig.from_pretrained(MODEL), 197)
    for precision in ("float32", "bf16") if has_fast_bf16(on_cpu=True) else ("float32",):
        with tempfile.TemporaryDirectory() as output_dir:
            setup = partial(training, folder=options.folder, output_dir=output_dir, bf16=precision == "bf16")
            contenders = {"transformers": partial(setup, stock), "ours": partial(setup, ours)}
            for _, results in race(contenders, [None], options.turns):
                print_table(
                    f"{NUM_STEPS} steps of {BATCH_SIZE} photos in {precision}",
                    results,
                    "transformers",
                    fraction_of_limit=lambda _, result, limit=limits[precision]: f"{work / result.median / limit:.0%}",
                )


if __name__ == "__main__":
    main()
