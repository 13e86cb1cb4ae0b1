"""Writes the model fixtures of the newest format, which every later release must load.

python tests/saved_formats.py

It adds what is missing and never replaces a file.
"""

from pathlib import Path

import torch
from cases import CASES
from safetensors.torch import save_file
from tiny import noise_image, scrambled

from hf_vit_igpt.models.migrations import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
NEWEST_MODELS = FIXTURES / f"format-{FORMAT_VERSION}" / "models"
# A model of each family, by the name of its case. Format 1 has one of every class.
NAMES = (
    "PatchViTForImageClassification",
    "IGPTForCausalImageModeling-pixel_order-rotary_base",
    "StagedCvTForImageClassification",
    "TNTForImageClassification",
    "QueryDETRForObjectDetection",
    "IPTForImageRestoration",
    "TransReIDForReidentification",
    "TransGANModel",
    "PatchBankForAnomalyDetection",
)


def write_model(case, folder):
    model, processor = scrambled(case.model()), case.processor()
    if str(case) == "PatchViTForImageClassification":
        model.set_ood_detector(torch.eye(2, model.config.hidden_size), threshold=0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    for code in folder.glob("*.py"):  # an installed package never runs it
        code.unlink()
    noise_image(12, 10).save(folder / "input.png")
    output = model(**processor(folder / "input.png", return_tensors="pt"))[0]
    save_file({"output": output.detach().contiguous()}, folder / "expected.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for case in CASES:
        folder = NEWEST_MODELS / str(case)
        if str(case) in NAMES and not folder.exists():
            write_model(case, folder)
