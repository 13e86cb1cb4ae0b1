import pytest
import torch
from tiny import igpt_config, scrambled
from torch.nn import functional as F

from hf_vit_igpt import IGPTForCausalImageModeling, IGPTForMaskedImageModeling
from hf_vit_igpt.models.igpt_choosers import ColorChooser


@pytest.fixture
def model():
    return scrambled(IGPTForCausalImageModeling(igpt_config(class_conditional=True)), 0.5)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def sample_plainly(model, prefix, choose, **inputs):
    """No cache: the whole image is read again for every pixel."""
    ids = F.pad(prefix, (0, 16 - prefix.shape[1]))
    for pixel in range(prefix.shape[1], 16):
        ids[:, pixel] = choose(model(ids, **inputs).logits[:, pixel])
    return ids


@pytest.mark.parametrize("num_kept", [0, 7, 16])
@pytest.mark.parametrize("class_ids", [None, torch.tensor([0, 2, 1])])
def test_sampling_agrees_with_its_plain_twin(model, num_kept, class_ids):
    prefix = torch.randint(5, (3, num_kept))
    expected = sample_plainly(model, prefix, ColorChooser(generator=seeded()), class_ids=class_ids)
    assert torch.equal(model.sample(3, prefix=prefix, class_ids=class_ids, generator=seeded()), expected)


def test_a_shared_prefix_is_kept_and_read_in_one_pass(model):
    prefix, lengths = torch.randint(5, (1, 10)), []
    model.igpt.blocks[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    images = model.sample(8, prefix=prefix)
    assert (images[:, :10] == prefix).all()
    assert len(images.unique(dim=0)) > 1
    assert lengths == [11, 1, 1, 1, 1, 1]


def test_samples_follow_the_models_distribution():
    model = scrambled(IGPTForCausalImageModeling(igpt_config(image_size=[1, 2], num_colors=3)), 0.3)
    images = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    expected = (-F.cross_entropy(model(images).logits.mT, images, reduction="none").sum(1)).exp()
    drawn = model.sample(20_000, generator=seeded())
    shares = (drawn[:, 0] * 3 + drawn[:, 1]).bincount(minlength=9) / 20_000
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 2}, [0, 5 / 8, 0, 3 / 8]),
        ({"top_p": 0.85}, [0, 50 / 95, 15 / 95, 30 / 95]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [25 / 3650, 2500 / 3650, 225 / 3650, 900 / 3650]),
    ],
)
def test_temperature_top_k_and_top_p(options, expected):
    logits = torch.tensor([0.05, 0.5, 0.15, 0.3]).log().expand(20_000, -1)
    shares = ColorChooser(**options)(logits).bincount(minlength=4) / 20_000
    assert shares.tolist() == pytest.approx(expected, abs=0.012)


def test_no_hidden_top_k_even_after_reloading():
    IGPTForCausalImageModeling(igpt_config(num_colors=512, image_size=[1, 1])).save_pretrained("saved")
    model = IGPTForCausalImageModeling.from_pretrained("saved")
    assert len(model.sample(5000).unique()) > 450
    assert len(model.generate(num_return_sequences=5000).unique()) > 450


def test_sampling_turns_dropout_off_and_back_on():
    model = scrambled(IGPTForCausalImageModeling(igpt_config(hidden_dropout_prob=0.5))).train()
    assert torch.equal(model.sample(4, generator=seeded()), model.sample(4, generator=seeded()))
    assert model.training


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_greedy_generate_agrees_with_sample(model, options):
    prefix = torch.randint(5, (2, 3))
    assert torch.equal(
        model.generate(prefix, do_sample=False, **options), model.sample(2, prefix=prefix, temperature=0)
    )


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({}, 16),
        ({"max_new_tokens": 99}, 16),
        ({"max_length": 99}, 16),
        ({"max_new_tokens": 2}, 5),
        ({"max_length": 9}, 9),
    ],
)
def test_generate_never_runs_past_the_last_pixel(model, options, length):
    assert model.generate(torch.randint(5, (2, 3)), **options).shape == (2, length)


def test_generate_takes_image_gpts_start_token(model):
    tokens = model.generate(torch.full((2, 1), 5), do_sample=False)
    assert torch.equal(tokens[:, 1:], model.sample(2, temperature=0))


def test_filling_keeps_the_rest_and_never_sees_what_it_replaces():
    model = scrambled(IGPTForMaskedImageModeling(igpt_config()), 0.5)
    ids, region = torch.randint(5, (3, 16)), torch.rand(3, 16) < 0.5
    filled = model.fill(ids, region, generator=seeded())
    assert torch.equal(filled[~region], ids[~region])
    assert torch.equal(model.fill(ids.where(~region, (ids + 1) % 5), region, generator=seeded()), filled)
    assert not torch.equal(model.fill(ids, region, generator=seeded(1)), filled)
