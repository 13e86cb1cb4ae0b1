"""Writes the fixtures that every later release must open.

python tests/saved_formats.py

It adds what is missing and never replaces a file.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from cases import CASES
from safetensors.torch import save_file
from tiny import noise_image, scrambled, write_class_folders

from hf_vit_igpt import train

FIXTURES = Path(__file__).parent / "fixtures"
RUN = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_steps": 4, "save_steps": 2}
RECIPE = {"ema_decay": 0.9, "layer_decay": 0.8, "learning_rate": 1e-2, "use_cpu": True}


def folder_of(case):
    """One model of each class in format 1, and every model that needs a later format."""
    version = 2 if getattr(case.model().config, "fields_beyond_stock", None) else 1
    return FIXTURES / f"format-{version}" / "models" / (case.model_class.__name__ if version == 1 else str(case))


def write_model(case, folder):
    model, processor = scrambled(case.model()), case.processor()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    for code in folder.glob("*.py"):  # an installed package never runs it
        code.unlink()
    noise_image(12, 10).save(folder / "input.png")
    output = model(**processor(folder / "input.png", return_tensors="pt"))[0]
    save_file({"output": output.detach().contiguous()}, folder / "expected.safetensors")


def write_run(folder):
    with tempfile.TemporaryDirectory() as scratch:
        train(
            "classification",
            write_class_folders(Path(scratch, "data"), 10),
            Path(scratch, "run"),
            model="vit-nano",
            **RUN,
            **RECIPE,
        )
        left_out = shutil.ignore_patterns("*.py", "training_args.bin")
        shutil.copytree(Path(scratch, "run", "checkpoint-2"), folder / "checkpoint-2", ignore=left_out)
        shutil.copy(Path(scratch, "run", "model.safetensors"), folder / "expected.safetensors")
        recipe = Path(scratch, "run", "recipe.yaml").read_text().replace(f"{scratch}/", "")
        (folder / "recipe.yaml").write_text(recipe)


if __name__ == "__main__":
    torch.manual_seed(0)
    root = FIXTURES / "format-1"
    for case in CASES:
        if not (folder := folder_of(case)).exists():
            write_model(case, folder)
    if not (root / "run").exists():
        write_run(root / "run")
