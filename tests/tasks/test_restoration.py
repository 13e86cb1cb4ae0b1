"""IPT and the restoration task."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from tiny import ipt_config, save_image, scrambled, smooth_image
from torch.nn import functional as F

from hf_vit_igpt import IPTConfig, IPTForImageRestoration, IPTImageProcessor, VisionTrainer, load_images
from hf_vit_igpt import VisionTrainingArguments as Arguments
from hf_vit_igpt.data.degradations import degrade
from hf_vit_igpt.metrics.restoration import psnr_and_ssim
from hf_vit_igpt.models.ipt import contrastive_loss
from hf_vit_igpt.models.ipt_config import Restoration
from hf_vit_igpt.models.tiles import blended_bands


def write_pairs(root, count=4):
    for index in range(count):
        save_image(root / "target" / f"{index}.png", smooth_image(index))
        save_image(root / "input" / f"{index}.bmp", ImageOps.invert(smooth_image(index)))
    return root


def tiled(restore, image, scale=1, overlap=0.25):
    return torch.cat([*blended_bands(restore, image, (8, 8), overlap, scale)], dim=1)


@pytest.mark.parametrize(("fields", "count"), [({}, 118_892_370), ({"restorations": ["sr2"]}, 115_460_419)])
def test_the_papers_preset_has_the_papers_parameters(fields, count):
    with torch.device("meta"):
        assert IPTForImageRestoration(IPTConfig.from_preset("ipt-base", **fields)).num_parameters() == count


@pytest.mark.parametrize("size", [(1, 1), (3, 40), (8, 8), (9, 7), (21, 30)], ids=str)
@pytest.mark.parametrize(("scale", "overlap"), [(1, 0), (3, 0.25), (2, 0.75)])
def test_tiles_cover_any_image_exactly(size, scale, overlap):
    image = torch.rand(3, *size)
    found = tiled(lambda tiles: F.interpolate(tiles, scale_factor=scale), image, scale, overlap)
    torch.testing.assert_close(found, F.interpolate(image[None], scale_factor=scale)[0])


def test_errors_at_a_tiles_edge_leave_no_seam():
    def darkened_edges(tiles):
        return F.pad(tiles[..., 1:-1, 1:-1], [1] * 4)

    inner = tiled(darkened_edges, torch.ones(1, 24, 24), overlap=0.5)[:, 1:-1, 1:-1]
    assert inner.min() > 0.78  # a plain mean of the tiles would give 0.25


def test_tiling_reads_a_bounded_number_of_tiles_at_once():
    sizes = []
    tiled(lambda tiles: sizes.append(len(tiles)) or tiles, torch.zeros(1, 8, 8000))
    assert max(sizes) * 64 <= 16 * 48 * 48 < sum(sizes) * 64


def test_shrinking_is_pillows_bicubic_and_noise_has_its_strength():
    image = smooth_image(0, (48, 36))
    clean = IPTImageProcessor()(image)["pixel_values"][0]
    expected = np.asarray(image.resize((16, 12), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(degrade(clean, Restoration.named("sr3")).permute(1, 2, 0) * 255, expected, atol=1.01)
    assert degrade(torch.full((3, 99, 99), 0.5), Restoration.named("denoise30")).std() * 255 == pytest.approx(30, 0.02)


def test_psnr_is_on_luma_without_the_border_or_on_rgb():
    clean = torch.rand(3, 20, 20) * 0.8
    redder = clean + torch.tensor([0.1, 0, 0])[:, None, None]
    assert psnr_and_ssim(redder, clean, Restoration.named("denoise30"))[0] == pytest.approx(-10 * np.log10(0.01 / 3))
    redder[:, :2] = 0
    luma_error = 65.738 * 0.1 / 256
    assert psnr_and_ssim(redder, clean, Restoration.named("sr2"))[0] == pytest.approx(-20 * np.log10(luma_error), 1e-4)
    assert psnr_and_ssim(clean, clean, Restoration.named("derain")) == pytest.approx([100, 1])


def test_the_contrastive_loss_by_hand():
    tokens = torch.tensor([[[1.0, 0], [2, 0]], [[0, 1], [0, 3]]])
    assert contrastive_loss(tokens) == pytest.approx(np.log1p(2 * np.exp(-1 / 0.07)), abs=1e-6)
    assert contrastive_loss(torch.ones(2, 2, 2)) == pytest.approx(np.log(3))
    batch = {"pixel_values": torch.rand(2, 3, 8, 8), "labels": torch.rand(2, 3, 16, 16)}
    model = IPTForImageRestoration(ipt_config())
    plain = model(**batch).loss
    model.config.contrastive_loss_weight = 0.1
    assert model(**batch).loss > plain


def test_a_model_keeps_the_restorations_named_and_starts_new_ones():
    model = scrambled(IPTForImageRestoration(ipt_config(restorations=["sr4", "denoise30"])))
    model.save_pretrained("both")
    tuned = IPTForImageRestoration.from_pretrained("both", restorations=["sr4", "clear"])
    image = torch.rand(1, 3, 5, 11)
    assert model(image, "sr4").reconstruction.shape == (1, 3, 20, 44)
    torch.testing.assert_close(tuned(image, "sr4").reconstruction, model(image, "sr4").reconstruction)
    assert {key.split(".for_")[1].split(".")[0] for key in tuned.untrained_keys} == {"clear"}
    with pytest.raises(ValueError, match="sr4, clear"):
        tuned(image)


def test_pairs_get_the_same_crop_and_flip():
    data = load_images(write_pairs(Path("data")), pairs=True, validation_fraction=0)
    model, args = IPTForImageRestoration(ipt_config(restorations=["invert"])), Arguments("run", horizontal_flip=0.5)
    batch = next(
        iter(VisionTrainer(model, args, None, data["train"], None, IPTImageProcessor()).get_train_dataloader())
    )
    assert batch["labels"].shape == (4, 3, 8, 8)
    torch.testing.assert_close(batch["pixel_values"], 1 - batch["labels"])


def test_one_model_learns_several_restorations(cli, restorer):
    scores = cli("evaluate", restorer, "--data", restorer.parent / "data").result
    assert scores["psnr/denoise30"] > scores["input_psnr/denoise30"] + 3
    assert scores["psnr"] == pytest.approx((scores["psnr/sr2"] + scores["psnr/denoise30"]) / 2)
    alone = cli("evaluate", restorer, "--data", restorer.parent / "data", "--restorations", "denoise30").result
    assert (alone["num_images"], alone["psnr"]) == (12, pytest.approx(scores["psnr/denoise30"]))
    assert (
        "sr3"
        in cli("evaluate", restorer, "--data", restorer.parent / "data", "--restorations", "sr3", fails=True).error
    )


def test_predict_writes_what_the_model_gives(cli, restorer):
    photo = save_image(Path("photo.png"), smooth_image(20, (19, 5)))
    assert "sr2, denoise30" in cli("predict", restorer, photo, fails=True).error
    record = cli("predict", restorer, photo, "--restoration", "sr2").result
    processor = IPTImageProcessor.from_pretrained(restorer)
    outputs = IPTForImageRestoration.from_pretrained(restorer)(**processor(photo), restoration="sr2")
    assert Image.open(record["output"]).size == (38, 10)
    np.testing.assert_allclose(Image.open(record["output"]), processor.decode(outputs.reconstruction)[0], atol=1)


def test_fine_tuning_on_pairs_and_its_mistakes(cli, restorer):
    command = ("train", "restoration", "--model", restorer, "--max_steps", 2, "--output_dir", "run", "--data")
    pairs = write_pairs(Path("pairs"))
    assert "needs a name" in cli(*command, pairs, "--restorations", "sr2", fails=True).error
    assert "needs pairs" in cli(*command, restorer.parent / "data", "--restorations", "derain", fails=True).error
    assert "psnr/invert" in cli(*command, pairs, "--restorations", "invert").result["validation"]
    save_image(pairs / "input" / "0.bmp")
    assert "0.png and its input differ" in cli("evaluate", "run", "--data", pairs, fails=True).error
    (pairs / "input" / "0.bmp").unlink()
    assert "0.png has no input" in cli("evaluate", "run", "--data", pairs, fails=True).error


def test_a_frozen_backbone_spares_each_restorations_own_parts_and_lora_is_refused():
    model = VisionTrainer(IPTForImageRestoration(ipt_config()), Arguments("run", freeze_backbone=True)).model
    assert all(weight.requires_grad == ("for_sr2" in name) for name, weight in model.named_parameters())
    with pytest.raises(ValueError, match="lora_rank does not apply"):
        VisionTrainer(model, Arguments("run", lora_rank=2))
