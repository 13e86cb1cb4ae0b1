import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from tiny import noise_image
from transformers import BitImageProcessor, ViTImageProcessor

from hf_vit_igpt import IGPTImageProcessor, PatchViTImageProcessor
from hf_vit_igpt.models.igpt_palette import nearest_colors, sample_pixels

COLORS = [[0, 0, 0], [255, 0, 0], [0, 200, 40], [250, 250, 250]]


def values(image, **settings):
    return PatchViTImageProcessor(**{"do_resize": False, **settings})(image, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize(
    "make_stock",
    [
        lambda: ViTImageProcessor(size={"height": 24, "width": 32}),
        lambda: BitImageProcessor(size={"shortest_edge": 30}, crop_size={"height": 25, "width": 25}),
    ],
)
@pytest.mark.parametrize("size", [(50, 77), (61, 40), (9, 9)])
def test_stock_settings_give_stock_pixels(make_stock, size):
    stock, photo = make_stock(), noise_image(*size)
    stock.save_pretrained("stock")
    ours = PatchViTImageProcessor.from_pretrained("stock")(photo, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(ours, stock(photo, return_tensors="pt")["pixel_values"], atol=1e-5, rtol=0)


def test_grey_is_the_same_in_every_form():
    grey = np.full((28, 28), 51, np.uint8)
    forms = [
        Image.fromarray(grey),
        grey,
        Image.fromarray(grey).convert("RGB"),
        torch.from_numpy(grey)[None],
        grey / 255,
    ]
    torch.testing.assert_close(values(forms), torch.full((5, 3, 28, 28), -0.6))
    assert IGPTImageProcessor([0, 50, 255], 4)(forms, return_tensors="pt")["input_ids"].unique().tolist() == [1]


def test_red_is_the_same_in_every_mode():
    red = Image.new("RGB", (4, 4), "red")
    for other in (red.convert("RGBA"), Image.new("CMYK", (4, 4), (0, 255, 255, 0)), red.convert("P")):
        assert torch.equal(values(other), values(red))
    assert (values(Image.new("RGBA", (4, 4), (9, 9, 9, 0))) == 1).all()


def test_sixteen_bits_keep_their_range():
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save("deep.png")
    assert values("deep.png", do_normalize=False)[0, 0, 0].tolist() == pytest.approx([0, 0.5, 1], abs=1e-4)


def test_exif_rotation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    noise_image(8, 16).save("turned.jpg", exif=exif)
    assert values("turned.jpg").shape == (1, 3, 16, 8)
    with Image.open("turned.jpg") as opened:
        assert torch.equal(values(opened), values("turned.jpg"))


@pytest.mark.parametrize("settings", [{}, {"do_resize": True, "size": 6}])
def test_floats_are_not_rescaled_and_dark_bytes_are(settings):
    assert values(np.full((4, 4, 3), 0.5), **settings).abs().max() < 1e-6
    assert values(np.ones((4, 4, 3), np.uint8), **settings).max() < -0.99
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        values(np.full((4, 4, 3), 200.0), **settings)


def test_bytes_without_rescaling():
    image = np.full((4, 4, 3), 100, np.uint8)
    assert (values(image, do_rescale=False) == 199).all()
    assert (image == 100).all()


@pytest.mark.parametrize(("ids", "as_palette"), [([0, 1], False), ([0, 2, 255], True), ([0, 300], False)])
def test_masks_keep_their_ids(ids, as_palette):
    mask = np.resize(np.array(ids), (8, 8))
    if as_palette:
        mask = Image.fromarray(mask.astype(np.uint8))
        mask.putpalette(bytes(reversed(range(256))) * 3)
    labels = PatchViTImageProcessor(13)(noise_image(), mask, return_tensors="pt")["labels"]
    assert (labels.dtype, labels.shape, labels.unique().tolist()) == (torch.int64, (1, 13, 13), ids)


def test_a_new_size_or_channel_count_brings_the_other_settings_along():
    BitImageProcessor(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}).save_pretrained("stock")
    processor = PatchViTImageProcessor.from_pretrained("stock", size=16, num_channels=1)
    pixels = processor(Image.new("L", (50, 40), 200))["pixel_values"]
    assert (pixels.shape, len(pixels.unique())) == ((1, 1, 16, 16), 1)


def test_an_unknown_setting_is_refused():
    with pytest.raises(TypeError, match="do_resise"):
        PatchViTImageProcessor()(noise_image(), do_resise=False)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_a_palette_survives_saving_and_decoding_inverts_encoding(convert, tmp_path):
    IGPTImageProcessor(palette=convert(COLORS), size={"height": 2, "width": 3}).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "preprocessor_config.json").read_text())["palette"] == COLORS
    processor, ids = IGPTImageProcessor.from_pretrained(tmp_path), torch.tensor([[0, 1, 2, 3, 2, 2]])
    (image,) = processor.decode(ids)
    assert (image.size, image.getpixel((0, 1))) == ((3, 2), (250, 250, 250))
    assert torch.equal(processor(image, return_tensors="pt")["input_ids"], ids)


@pytest.mark.parametrize("palette", [[[-1, 0, 1]], [[0.2, 0.4, 0.9]], [[1, 2]], []])
def test_a_palette_in_other_units_is_refused(palette):
    with pytest.raises(ValueError, match="palette"):
        IGPTImageProcessor(palette)


def test_tokens_are_the_exact_nearest_colours():
    random = np.random.default_rng(0)
    pixels, palette = random.integers(0, 256, (5000, 3)), random.uniform(0, 255, (512, 3))
    found = nearest_colors(torch.from_numpy(pixels).float(), torch.from_numpy(palette))
    assert found.tolist() == cdist(pixels, palette).argmin(1).tolist()


def test_fitting_finds_the_clusters():
    random = np.random.default_rng(0)
    centres = np.array([[20, 20, 20], [200, 30, 30], [230, 230, 230]])
    images = (centres[random.integers(0, 3, (20, 8, 8))] + random.integers(-5, 6, (20, 8, 8, 3))).astype(np.uint8)
    assert np.abs(IGPTImageProcessor.fit(images, num_colors=3, size=8).palette - centres).max() <= 1


def test_grey_images_give_a_grey_palette_no_longer_than_they_need():
    image = np.array([[0, 90], [90, 255]], np.uint8)
    assert IGPTImageProcessor.fit([image], num_colors=16, size=2).palette == [[0], [90], [255]]


def test_the_pixel_sample_is_bounded_and_even():
    sample = sample_pixels((torch.full((1, 10, 10), shade) for shade in range(200)), seed=0, limit=1000)
    assert sample.shape == (1000, 1)
    assert sample.mean() == pytest.approx(99.5, abs=6)


def test_a_large_mask_is_the_same_when_found_a_few_classes_at_a_time(monkeypatch):
    monkeypatch.setattr("hf_vit_igpt.models.vit_processor._LOGITS_AT_ONCE", 2 * 9 * 11)
    logits = torch.randn(1, 5, 4, 4)
    (found,) = PatchViTImageProcessor().post_process_semantic_segmentation({"logits": logits}, [(9, 11)])
    assert torch.equal(found, torch.nn.functional.interpolate(logits, (9, 11), mode="bilinear")[0].argmax(0))
