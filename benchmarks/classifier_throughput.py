"""Images per second of the classifiers that some recipes build, in inference and in training steps.

python benchmarks/classifier_throughput.py training_scripts/recipes/fashion-mnist-{vit,cvt,tnt}.yaml
"""

from functools import partial
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForImageClassification
from turns import apart, arguments, print_hardware, print_table, race

from hf_vit_igpt.models.auto import FAMILIES

BATCH_SIZE, NUM_BATCHES = 64, 10
SIZE, NUM_CHANNELS, NUM_CLASSES = (28, 28), 1, 10


def build(recipe):
    settings = yaml.safe_load(recipe.read_text())
    preset = settings["model"]
    kind = next(family.config_class for family in FAMILIES if preset in family.config_class.presets)
    fields = {name: value for name, value in settings.items() if name in kind.__dataclass_fields__}
    config = kind.from_preset(
        preset, **kind.fields_for_data(preset, SIZE, NUM_CHANNELS) | fields, num_labels=NUM_CLASSES
    )
    return AutoModelForImageClassification.from_config(config)


def count_parameters(recipe):
    return build(recipe).num_parameters()


def on_noise(recipe):
    model, pixels = build(recipe), torch.randn(BATCH_SIZE, NUM_CHANNELS, *SIZE)
    labels, optimizer = torch.arange(BATCH_SIZE) % NUM_CLASSES, torch.optim.AdamW(model.parameters(), fused=True)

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
    parser = arguments(__doc__)
    parser.add_argument("recipes", type=Path, nargs="+")
    options = parser.parse_args()
    print_hardware()
    sizes = {recipe.stem: apart(count_parameters, recipe) for recipe in options.recipes}
    contenders = {recipe.stem: partial(on_noise, recipe) for recipe in options.recipes}
    for work, results in race(contenders, ("Inference", "Training"), options.turns):
        print_table(
            work,
            results,
            options.recipes[0].stem,
            parameters=lambda name, _: f"{sizes[name]:,}",
            images_per_second=lambda _, result: f"{BATCH_SIZE * NUM_BATCHES / result.median:,.0f}",
        )


if __name__ == "__main__":
    main()
