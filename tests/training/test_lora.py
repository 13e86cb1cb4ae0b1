import copy
import os
import stat
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import assert_same_weights, noise_image, scrambled, vit_config, vit_processor
from transformers import AutoImageProcessor

from hf_vit_igpt import (
    PatchViTForImageClassification,
    Predictor,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
    train,
)


@pytest.mark.parametrize(
    ("task", "base", "data", "options"),
    [
        ("classification", "classifier", "shades", {"pooling": "attention", "image_size": 12, "ema_decay": 0.9}),
        ("segmentation", "classifier", "boxes", {}),
        ("next-pixel", "next_pixel_model", "shades", {"class_conditional": True}),
    ],
)
def test_train_resume_save_and_merge(cli, task, base, data, options, request):
    base, data = request.getfixturevalue(base), request.getfixturevalue(data)
    options = {**options, "lora_rank": 2, "max_steps": 6, "eval_steps": 4, "learning_rate": 1e-2}
    train(task, data, "run", model=base, **options)
    train(task, data, "resumed", model=base, resume_from_checkpoint="run/checkpoint-4", **options)
    cli("convert", "run/adapter", "--to", "native", "--output_dir", "merged")
    model, resumed, merged, start = (Predictor(folder).model for folder in ("run", "resumed", "merged", base))
    assert_same_weights(resumed, model)
    torch.testing.assert_close(dict(merged.named_parameters()), dict(model.named_parameters()), atol=1e-6, rtol=0)

    before, after = start.base_model.blocks[0], model.base_model.blocks[0]
    assert torch.equal(after.norm1.weight, before.norm1.weight)
    assert torch.linalg.matrix_rank(after.mlp.fc1.weight - before.mlp.fc1.weight, atol=1e-5) == 2
    assert not [
        name
        for name in load_file("run/checkpoint-4/adapter_model.safetensors")
        if ".blocks." in name and "lora" not in name
    ]

    inputs = AutoImageProcessor.from_pretrained("run/adapter")(noise_image(), return_tensors="pt")
    adapted = PeftModel.from_pretrained(type(model).from_pretrained(base, config="run/adapter"), "run/adapter")
    torch.testing.assert_close(adapted(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="its lora_rank was 2, and is now 3"):
        train(task, data, "run", model=base, resume_from_checkpoint=True, **options | {"lora_rank": 3})
    assert "LoRA adapter" in cli("evaluate", "run/checkpoint-4", "--data", data, fails=True).error


def test_accumulation_equals_one_large_batch(shades):
    start, models = scrambled(PatchViTForImageClassification(vit_config(num_labels=2))), []
    for batch_size in (2, 6):
        batches = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 6 // batch_size}
        args = VisionTrainingArguments(
            "run", lora_rank=2, optim="sgd", learning_rate=0.1, max_grad_norm=0, max_steps=2, **batches
        )
        trainer = VisionTrainer(copy.deepcopy(start), args, None, load_images(shades)["train"], None, vit_processor())
        trainer.train()
        models.append(trainer.plain_model())
    assert_same_weights(*models, atol=1e-5)


def test_a_preset_has_nothing_to_adapt(shades):
    with pytest.raises(ValueError, match="untrained preset"):
        train("classification", shades, "run", model="vit-nano", lora_rank=2)
    assert not Path("run").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
@pytest.mark.parametrize("options", [{"ema_decay": 0.9}, {"ema_decay": 0.9, "lora_rank": 2}], ids=["whole", "adapter"])
def test_every_file_of_a_checkpoint_and_a_model_follows_the_umask(shades, options):
    model = PatchViTForImageClassification(vit_config(num_labels=2))
    args = VisionTrainingArguments("run", max_steps=1, **options)
    original_umask = os.umask(0o027)
    try:
        trainer = VisionTrainer(model, args, None, load_images(shades)["train"], None, vit_processor())
        trainer.train()
        trainer.save_model()
    finally:
        os.umask(original_umask)
    assert Path("run/checkpoint-1/training_weights.safetensors").exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("run").rglob("*")} == {0o640, 0o750}
