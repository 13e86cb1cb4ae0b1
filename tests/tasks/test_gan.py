"""TransGAN and the gan task."""

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from tiny import gan_config, gan_processor, scrambled

from hf_vit_igpt import TransGANConfig, TransGANModel, VisionTrainer, VisionTrainingArguments, load_images
from hf_vit_igpt.metrics.frechet import frechet_distance
from hf_vit_igpt.models.transgan_augmentation import _cut_out, _translate, augment
from hf_vit_igpt.models.transgan_config import StageShape
from hf_vit_igpt.models.transgan_layers import GridAttention, GridStage


def test_the_papers_preset_has_the_papers_parameters():
    with torch.device("meta"):
        model = TransGANModel(TransGANConfig.from_preset("transgan-cifar"))
    counts = [sum(map(torch.numel, part.parameters())) for part in (model.generator, model.discriminator)]
    assert counts == [83_312_495, 10_210_400]


def test_the_position_bias_is_looked_up_by_query_minus_key():
    attention = GridAttention(2, 1, side=2, is_noisy=False)
    attention.offsets.weight.data = torch.arange(9.0)[:, None]
    assert attention.position_bias()[0].tolist() == [[4, 3, 1, 0], [5, 4, 2, 1], [7, 6, 4, 3], [8, 7, 5, 4]]


def test_grid_attention_runs_each_window_on_its_own():
    whole, single = (GridStage(gan_config(), StageShape(side, 4, 1, 2), is_discriminator=False) for side in (4, 2))
    single.blocks = whole.blocks
    whole.positions.data.zero_(), single.positions.data.zero_()
    grid = torch.randn(3, 4, 4, 4)
    torch.testing.assert_close(whole(grid)[..., :2, 2:], single(grid[..., :2, 2:]))


def test_bicubic_stages_and_pixel_norm():
    model = TransGANModel(gan_config(generator_sizes=[8, 8], pixel_norm=True))
    assert model.sample(2).shape == (2, 3, 8, 8)
    assert not [name for name, _ in model.named_parameters() if "norm" in name]


def test_one_backward_pass_gives_the_gradients_of_both_losses():
    model = scrambled(TransGANModel(gan_config(differentiable_augmentation=False))).train()
    for part in model.discriminator.modules():
        part.training = False  # without noise, the plain twin below draws the same numbers
    real = torch.randn(3, 3, 8, 8)
    torch.manual_seed(1)
    model(real).loss.backward()

    def critic(images):
        return model.discriminator.score(model.discriminator(images, explicit=True))

    torch.manual_seed(1)
    fake, share = model.generator(torch.randn(3, 4)), torch.rand(3, 1, 1, 1)
    mixed = (share * real + (1 - share) * fake).detach().requires_grad_()
    slopes = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)[0]
    penalty = ((slopes.square().sum((1, 2, 3)).sqrt() - 1) ** 2).mean()
    critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty + 0.001 * critic(real).mean() ** 2
    for network, loss in ((model.discriminator, critic_loss), (model.generator, -critic(fake).mean())):
        weights = [weight for name, weight in network.named_parameters() if "noise" not in name]
        expected = torch.autograd.grad(loss, weights)
        torch.testing.assert_close([weight.grad for weight in weights], list(expected), atol=1e-4, rtol=1e-4)


def test_augmentation_moves_cuts_and_passes_gradients():
    ones = torch.ones(200, 1, 10, 10)
    assert set(_translate(ones).sum((1, 2, 3)).tolist()) == {100, 90, 80, 81, 72, 64}
    assert (1 - _cut_out(ones)).sum((1, 2, 3)).max() == 25
    images = torch.randn(2, 3, 10, 10, requires_grad=True)
    augment(images).square().sum().backward()
    assert images.grad.count_nonzero() > 200


@pytest.mark.parametrize("count", [50, 4])
def test_the_frechet_distance_is_scipys(count):
    random = np.random.default_rng(0)
    first, second = random.normal(size=(count, 6)), random.normal(1, 2, (count, 6)) @ random.normal(size=(6, 6))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet_distance(first, second) == pytest.approx(expected, rel=1e-5)
    assert frechet_distance(first, first) == pytest.approx(0, abs=1e-9)


def test_each_network_keeps_its_own_steps_and_rate_in_a_checkpoint(shades):
    model = TransGANModel(gan_config(steps_per_generator_step=3))
    args = VisionTrainingArguments("run", max_steps=7, learning_rate=1e-4, backbone_learning_rate=3e-4)
    VisionTrainer(model, args, None, load_images(shades)["train"], None, gan_processor()).train()
    saved = torch.load("run/checkpoint-7/optimizer.pt", weights_only=True)
    steps = {
        (group["initial_lr"], int(saved["state"][key]["step"]))
        for group in saved["param_groups"]
        for key in group["params"]
    }
    assert steps == {(1e-4, 2), (3e-4, 7)}


def test_training_brings_the_distance_down_and_no_name_says_fid(cli, gan, shades, classifier):
    for part in (TransGANModel(gan_config()), gan_processor()):
        part.save_pretrained("untrained")
    before = cli("evaluate", "untrained", "--data", shades, "--feature_model", classifier).result
    after = cli("evaluate", gan, "--data", shades, "--batch_size", 5).result
    assert after["frechet_distance"] < before["frechet_distance"] / 2
    assert after["frechet_distance"] == pytest.approx(
        cli("evaluate", gan, "--data", shades).result["frechet_distance"], 1e-2
    )
    assert "FID" not in str(after) + (gan / "README.md").read_text()
    assert len(list((gan / "samples").iterdir())) == 2


def test_grids_and_interpolations(cli, gan, next_pixel_model):
    for name, flags in {"a": (), "again": ("--batch_size", 16), "b": ("--seed", 1)}.items():
        cli("sample", gan, "--output", f"{name}.png", *flags)
    first, again, other = (np.asarray(Image.open(f"{name}.png"), int) for name in ("a", "again", "b"))
    assert abs(first - again).max() <= 1 < abs(first - other).max()
    cli("sample", gan, "--output", "walk.png", "--interpolate", 5, "--num_images", 2)
    assert Image.open("walk.png").size == (5 * 68 + 4, 2 * 68 + 4)
    assert "top_k does not apply" in cli("sample", gan, "--output", "a.png", "--top_k", 2, fails=True).error
    assert (
        "does not apply" in cli("sample", next_pixel_model, "--output", "a.png", "--interpolate", 3, fails=True).error
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"image_size": [8, 16]}, "square"),
        ({"image_size": 10, "generator_windows": [0, 0]}, "multiple of 4"),
        ({"generator_sizes": [16, 8]}, "a quarter"),
        ({"generator_windows": [0, 3]}, "does not divide"),
        ({"image_size": 512}, "the limit is"),
    ],
)
def test_shapes_that_cannot_work_are_refused(fields, named):
    with pytest.raises(ValueError, match=named):
        gan_config(**fields)
