import os
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from tiny import noise_image, save_image, scrambled, vit_config, vit_processor, write_class_folders

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    PatchViTModel,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
)
from hf_vit_igpt.data.rows import ImageRows
from hf_vit_igpt.tasks import get_task
from hf_vit_igpt.tasks.base.data import TaskData
from hf_vit_igpt.training.token_cache import TokenCache
from hf_vit_igpt.training.token_files import CAP_VARIABLE


@dataclass(frozen=True)
class Whole:
    mirrored: bool = False

    def render(self, processor, pixels):
        pixel_values = processor.encode([processor.resize_and_crop(pixels)])["pixel_values"][0]
        return pixel_values.flip(-1) if self.mirrored else pixel_values


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets/hf_vit_igpt/tokens"


@pytest.fixture
def backbone():
    return scrambled(PatchViTModel(vit_config()))


@pytest.fixture
def rows(tmp_path):
    write_class_folders(tmp_path / "data", 3)
    return ImageRows(load_images(tmp_path / "data", validation_fraction=0)["train"])


def count_images_through(block):
    counts = []
    block.register_forward_hook(lambda _block, inputs, _output: counts.append(len(inputs[0])))
    return counts


def assert_right_tokens(cache, backbone, image, mirrored=False):
    view = Whole(mirrored)
    tokens = cache.get(image, view)
    pixel_values = view.render(vit_processor(), vit_processor().read(image))[None]
    hidden_states = backbone.eval()(pixel_values, output_hidden_states=True).hidden_states
    expected = torch.cat([hidden_states[layer] for layer in cache.layers])
    torch.testing.assert_close(tokens.float(), expected, atol=1e-2, rtol=1e-2)


def test_frozen_layers_run_once_for_all_runs(backbone, rows):
    counts = count_images_through(backbone.blocks[0])
    for _ in range(2):
        cache = TokenCache(backbone, vit_processor(), (0, 1))
        cache.fill(rows, lambda example: [Whole(), Whole(mirrored=True)])
        cache.get_many([(rows[index].image, Whole()) for index in range(len(rows))])
    assert sum(counts) == 2 * len(rows)
    assert_right_tokens(cache, backbone, rows[0].image)
    assert_right_tokens(cache, backbone, rows[0].image, mirrored=True)


def test_changed_weights_images_or_processors_meet_no_old_tokens(backbone, rows):
    image = rows[0].image
    first = TokenCache(backbone, vit_processor(), (1,)).get(image, Whole())

    processor = vit_processor()
    processor.do_normalize = False
    assert not torch.equal(TokenCache(backbone, processor, (1,)).get(image, Whole()), first)

    save_image(Path(image["path"]), noise_image(seed=99))
    assert_right_tokens(TokenCache(backbone, vit_processor(), (1,)), backbone, image)

    scrambled(backbone.blocks[0], std=0.5)
    assert_right_tokens(TokenCache(backbone, vit_processor(), (1,)), backbone, image)


@pytest.mark.parametrize("damage", [lambda content: content[:-20], lambda content: content[:-40] + bytes(40)])
def test_a_damaged_file_is_computed_again(backbone, rows, folder, damage):
    TokenCache(backbone, vit_processor(), (1,)).get(rows[0].image, Whole())
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert_right_tokens(TokenCache(backbone, vit_processor(), (1,)), backbone, rows[0].image)


def test_past_the_cap_tokens_are_computed_and_idle_files_make_room(backbone, rows, folder, monkeypatch, caplog):
    num_bytes = 5 * 16 * 2  # of one image's tokens
    monkeypatch.setenv(CAP_VARIABLE, str(2.5 * num_bytes / 1e9))
    cache = TokenCache(backbone, vit_processor(), (1,))
    cache.fill(rows, lambda example: [Whole()])
    old_files = set(folder.iterdir())
    assert len(old_files) == 2
    assert "token cache" in caplog.text
    assert_right_tokens(cache, backbone, rows[len(rows) - 1].image)

    TokenCache(backbone, vit_processor(), (2,)).get(rows[0].image, Whole())
    assert set(folder.iterdir()) == old_files  # their run may still be going
    for path in old_files:
        os.utime(path, (0, 0))
    TokenCache(backbone, vit_processor(), (2,)).get(rows[0].image, Whole())
    assert len(set(folder.iterdir()) - old_files) == 1
    assert len(list(folder.iterdir())) <= 2

    monkeypatch.setenv(CAP_VARIABLE, "lots")
    with pytest.raises(InputError, match=CAP_VARIABLE):
        TokenCache(backbone, vit_processor(), (0,)).get(rows[0].image, Whole())


@pytest.mark.parametrize(
    ("arguments", "is_cached"),
    [({"frozen_blocks": 1}, True), ({}, False), ({"frozen_blocks": 1, "horizontal_flip": 0.5}, False)],
)
def test_the_trainer_caches_only_what_cannot_change(rows, arguments, is_cached, monkeypatch):
    seen = []

    class Data(TaskData):
        def token_layers(self, model):
            return (1,)

        def token_views(self, example):
            return [Whole()]

        def collate(self, examples):
            seen.append(self.token_cache is not None)
            return {**self.collate_inputs(examples), "labels": torch.zeros(len(examples), dtype=torch.long)}

    task = replace(get_task("classification"), data=Data)
    monkeypatch.setattr("hf_vit_igpt.training.trainer.get_task", lambda name: task)
    model = PatchViTForImageClassification(vit_config())
    args = VisionTrainingArguments("out", max_steps=1, save_strategy="no", **arguments)
    trainer = VisionTrainer(model, args, None, rows.source, None, vit_processor(), task="classification")
    trainer.train()
    assert set(seen) == {is_cached}
    assert trainer.task_data.token_cache is None
