"""Saving: inside other models, under FSDP, with the right permissions and with the code of every head."""

import json
import os
import stat
from pathlib import Path

import pytest
import torch
import transformers as hf
from cases import CASES
from safetensors.torch import load_file
from tiny import BLOCKS, assert_same_weights, scrambled, vit_config
from torch.distributed.fsdp import FSDPModule

from hf_vit_igpt import IGPTModel, PatchViTForImageClassification, PatchViTModel
from hf_vit_igpt.models.remote_code import saved_code

BACKBONES = [case for case in CASES if not case.has_head]


class Composite(hf.PreTrainedModel):
    """A user's model that holds one of ours, and is saved by transformers' own code."""

    config_class = hf.PreTrainedConfig

    def __init__(self, encoder):
        super().__init__(hf.PreTrainedConfig())
        self.encoder = encoder
        self.post_init()


@pytest.mark.parametrize("case", BACKBONES, ids=str)
def test_another_models_save_pretrained_keeps_our_names(case):
    composite = Composite(scrambled(case.model()))
    composite.save_pretrained("saved")
    torch.testing.assert_close(load_file("saved/model.safetensors"), dict(composite.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_class", "stock_config"),
    [
        (PatchViTModel, hf.ViTConfig(image_size=8, patch_size=4, intermediate_size=8, **BLOCKS)),
        (IGPTModel, hf.ImageGPTConfig(n_embd=8, n_layer=1, n_head=2, n_positions=16, vocab_size=6)),
    ],
)
def test_an_imported_model_is_saved_under_our_names_by_any_code(model_class, stock_config):
    hf.AutoModel.from_config(stock_config).save_pretrained("stock")
    model = model_class.from_pretrained("stock")
    hf.PreTrainedModel.save_pretrained(model, "alone")
    assert_same_weights(model_class.from_pretrained("alone"), model)
    composite = Composite(model)
    composite.save_pretrained("inside")
    assert load_file("inside/model.safetensors").keys() == composite.state_dict().keys()


def test_a_vit_as_the_encoder_of_a_captioning_model():
    text = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=9, add_cross_attention=True, is_decoder=True)
    model = hf.VisionEncoderDecoderModel(encoder=PatchViTModel(vit_config()), decoder=hf.GPT2LMHeadModel(text))
    scrambled(model).save_pretrained("saved")
    loaded = hf.VisionEncoderDecoderModel.from_pretrained("saved")
    pixel_values, words = torch.randn(2, 3, 8, 8), torch.ones(2, 3, dtype=torch.long)
    expected = model(pixel_values, decoder_input_ids=words).logits
    torch.testing.assert_close(loaded(pixel_values, decoder_input_ids=words, labels=words).logits, expected)
    assert len(loaded.generate(pixel_values, max_new_tokens=2, decoder_start_token_id=0, pad_token_id=0)) == 2


def test_the_subclass_that_fsdp_swaps_in_is_saved_as_our_class():
    model = PatchViTForImageClassification(vit_config(task="classification"))
    model.save_pretrained("plain")
    for module in (model, model.vit):  # as `fully_shard` does
        module.__class__ = type(f"FSDP{type(module).__name__}", (FSDPModule, type(module)), {})
    model.save_pretrained("sharded")
    assert {file.name for file in Path("sharded").iterdir()} == {file.name for file in Path("plain").iterdir()}
    assert Path("sharded/config.json").read_text() == Path("plain/config.json").read_text()
    assert PatchViTForImageClassification.from_pretrained("sharded").config.task == "classification"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no umask")
@pytest.mark.parametrize("options", [{}, {"max_shard_size": "4kB"}, {"variant": "fp16"}], ids=str)
def test_weights_follow_the_umask(options):
    model = PatchViTModel(vit_config())
    earlier_umask = os.umask(0o027)
    try:
        for _ in range(2):  # into a new folder, and then over a model
            model.save_pretrained("saved", **options)
            assert {stat.S_IMODE(file.stat().st_mode) for file in Path("saved").iterdir()} == {0o640}
    finally:
        os.umask(earlier_umask)


@pytest.mark.parametrize("case", BACKBONES, ids=str)
def test_a_saved_model_carries_the_code_of_every_head_in_its_family(case):
    case.model().save_pretrained("saved")
    auto_map = json.loads(Path("saved/config.json").read_text())["auto_map"]
    saved_modules = {file.stem for file in saved_code(Path("saved"))}
    for relative in CASES:
        if relative.model_class.config_class is case.model_class.config_class:
            module, name = auto_map[relative.auto_class.__name__].split(".")
            assert name == relative.model_class.__name__
            assert module in saved_modules
