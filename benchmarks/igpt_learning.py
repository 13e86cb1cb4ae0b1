"""Test loss and training time of iGPT recipes, all with one model's palette.

python benchmarks/igpt_learning.py MODEL DATA RECIPE...

A run fits its own palette, and another palette can move the loss by several hundredths of a nat.
"""

import argparse
import json
from pathlib import Path

import yaml
from transformers import set_seed

from hf_vit_igpt import IGPTConfig, IGPTForCausalImageModeling, IGPTImageProcessor, train

QUIET = {"save_strategy": "no", "eval_strategy": "no", "num_preview_images": 0, "disable_tqdm": True}


def train_recipe(recipe, processor, data):
    field_names = {field.name for field in IGPTConfig.own_fields()}
    fields = {name: value for name, value in recipe.items() if name in field_names}
    settings = {name: value for name, value in recipe.items() if name not in field_names and name != "eval_steps"}
    settings["learning_rate"] = float(recipe["learning_rate"])  # YAML reads 1e-3 as text
    set_seed(42)
    model = IGPTForCausalImageModeling(IGPTConfig.from_preset(recipe["model"], **fields))
    settings |= {"model": model, "processor": processor, "data": data, **QUIET}
    return train("next-pixel", **settings).scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("recipes", nargs="+", type=Path)
    options = parser.parse_args()
    for file in options.recipes:
        processor = IGPTImageProcessor.from_pretrained(options.model)
        scores = train_recipe(yaml.safe_load(file.read_text()), processor, options.data)
        losses = {split: round(scores[split]["nats_per_pixel"], 4) for split in ("validation", "test")}
        print(json.dumps({"recipe": file.stem, "train_seconds": scores["train_seconds"], **losses}), flush=True)


if __name__ == "__main__":
    main()
