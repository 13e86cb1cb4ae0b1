"""Images per second of the classifiers that some recipes build, in inference and in training steps.

python benchmarks/classifier_throughput.py training_scripts/recipes/fashion-mnist-{vit,cvt,tnt}.yaml
"""

from functools import partial
from pathlib import Path

import torch
import yaml
from timing import make_parser, print_hardware, print_table, run_in_subprocess, time_contenders
from transformers import AutoModelForImageClassification

from hf_vit_igpt.models.auto import FAMILIES

BATCH_SIZE = 64
NUM_BATCHES = 10
SIZE = (28, 28)
NUM_CHANNELS = 1
NUM_CLASSES = 10


def build(recipe):
    settings = yaml.safe_load(recipe.read_text())
    preset = settings["model"]
    config_class = next(family.config_class for family in FAMILIES if preset in family.config_class.presets)
    fields = config_class.fields_for_data(preset, SIZE, NUM_CHANNELS)
    fields |= {name: value for name, value in settings.items() if name in config_class.__dataclass_fields__}
    config = config_class.from_preset(preset, **fields, num_labels=NUM_CLASSES)
    return AutoModelForImageClassification.from_config(config)


def count_parameters(recipe):
    return build(recipe).num_parameters()


def set_up(recipe):
    model = build(recipe)
    pixels = torch.randn(BATCH_SIZE, NUM_CHANNELS, *SIZE)
    labels = torch.arange(BATCH_SIZE) % NUM_CLASSES
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run(work):
        model.train(work == "Training")
        for _ in range(NUM_BATCHES):
            with torch.set_grad_enabled(model.training):
                loss = model(pixels, labels=labels).loss
            if model.training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return run


def main():
    parser = make_parser(__doc__)
    parser.add_argument("recipes", type=Path, nargs="+")
    options = parser.parse_args()
    print_hardware()
    sizes = {recipe.stem: run_in_subprocess(count_parameters, recipe) for recipe in options.recipes}
    contenders = {recipe.stem: partial(set_up, recipe) for recipe in options.recipes}
    for work, results in time_contenders(contenders, ("Inference", "Training"), options.rounds):
        print_table(
            work,
            results,
            options.recipes[0].stem,
            parameters=lambda name, _: f"{sizes[name]:,}",
            images_per_second=lambda _, result: f"{BATCH_SIZE * NUM_BATCHES / result.median:,.0f}",
        )


if __name__ == "__main__":
    main()
