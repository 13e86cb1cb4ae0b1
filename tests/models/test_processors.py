import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from tiny import noise_image
from transformers import (
    AutoImageProcessor,
    BitImageProcessor,
    DetrImageProcessor,
    ImageGPTImageProcessor,
    SegformerImageProcessor,
    ViTImageProcessor,
)

from hf_vit_igpt import IGPTImageProcessor, IPTImageProcessor, PatchViTImageProcessor, QueryDETRImageProcessor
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
    PatchViTImageProcessor().save_pretrained("ours")
    with pytest.raises(TypeError, match="do_resise"):
        PatchViTImageProcessor()(noise_image(), do_resise=False)
    with pytest.raises(TypeError, match="do_resise"):
        PatchViTImageProcessor(do_resise=False)
    with pytest.raises(TypeError, match="do_resise"):
        PatchViTImageProcessor.from_pretrained("ours", do_resise=False)


def test_a_pipelines_model_arguments_are_handed_back():
    PatchViTImageProcessor().save_pretrained("ours")
    _, unused = PatchViTImageProcessor.from_pretrained("ours", dtype="float16", size=8, return_unused_kwargs=True)
    assert unused == {"dtype": "float16"}


CLUSTERS = (np.array(COLORS) / 127.5 - 1).tolist()
SQUARE = {"height": 6, "width": 6}
STOCK_PAIRS = {
    "vit": (PatchViTImageProcessor, ViTImageProcessor, {"size": SQUARE}),
    "detr": (QueryDETRImageProcessor, DetrImageProcessor, {"size": {"shortest_edge": 6, "longest_edge": 8}}),
    "igpt": (IGPTImageProcessor, ImageGPTImageProcessor, {"size": SQUARE, "clusters": CLUSTERS}),
    "ipt": (IPTImageProcessor, ViTImageProcessor, {"do_resize": False, "do_normalize": False}),
}
# Each with the families that refuse it.
STOCK_ARGUMENTS = [
    ({"do_convert_rgb": True, "device": "cpu", "data_format": "channels_first", "disable_grouping": True}, ""),
    ({"do_convert_rgb": False}, ""),
    ({"input_data_format": "channels_first"}, ""),
    ({"input_data_format": "channels_last"}, ""),
    ({"size": {"height": 4, "width": 5}, "resample": 3}, ""),
    ({"do_resize": False}, "igpt"),
    ({"do_resize": True}, "ipt"),
    ({"do_rescale": False}, "igpt"),
    ({"rescale_factor": 1 / 100}, "igpt"),
    ({"do_normalize": False}, "igpt"),
    ({"image_mean": [0.1, 0.2, 0.3], "image_std": 0.7}, "igpt"),
    ({"do_center_crop": True, "crop_size": {"height": 9, "width": 3}}, "detr igpt"),
    ({"do_pad": True}, "ipt"),
    ({"do_pad": False}, "detr"),
    ({"pad_size": {"height": 20, "width": 20}}, "vit detr igpt ipt"),
    ({"data_format": "channels_last"}, "vit detr igpt ipt"),
]


@pytest.mark.parametrize("family", STOCK_PAIRS)
@pytest.mark.parametrize(("arguments", "refused_by"), STOCK_ARGUMENTS, ids=str)
def test_a_stock_argument_works_alike_or_is_refused_by_name(family, arguments, refused_by):
    our_class, stock_class, settings = STOCK_PAIRS[family]
    # Either end of this array can hold the channels.
    image = np.array(noise_image(3, 11)) if "input_data_format" in arguments else noise_image(10, 12)
    stock_class(**settings).save_pretrained("plain")
    stock = stock_class(**settings | arguments)
    stock.save_pretrained("changed")
    ways = {
        "constructor": lambda: our_class(**settings | arguments)(image),
        "call": lambda: our_class(**settings)(image, **arguments),
        "from_pretrained": lambda: our_class.from_pretrained("plain", **arguments)(image),
        "file": lambda: our_class.from_pretrained("changed")(image),
    }
    for way, process in ways.items():
        if family in refused_by.split():
            with pytest.raises(ValueError, match=next(iter(arguments))):
                process()
        else:
            name = stock.model_input_names[0]
            expected = stock(image, return_tensors="pt")[name]
            torch.testing.assert_close(process()[name], expected, atol=1e-4, rtol=1e-5, check_dtype=False, msg=way)


def test_a_calls_size_is_cropped_as_in_transformers():
    stock = BitImageProcessor(size={"shortest_edge": 8}, crop_size=SQUARE)
    call = {"images": noise_image(20, 30), "size": {"height": 9, "width": 12}, "return_tensors": "pt"}
    ours = PatchViTImageProcessor.from_dict(stock.to_dict())
    torch.testing.assert_close(ours(**call)["pixel_values"], stock(**call)["pixel_values"])


def test_a_chosen_rescale_factor_applies_to_deep_images():
    image = np.array(noise_image(), np.int32) * 16
    stock = ViTImageProcessor(do_resize=False, rescale_factor=1 / 4095)
    expected = stock(image, return_tensors="pt")["pixel_values"]
    for dtype in (np.uint16, np.int32, np.float32):
        torch.testing.assert_close(values(image.astype(dtype), rescale_factor=1 / 4095), expected)


def test_reduced_labels_equal_segformers_and_are_saved():
    PatchViTImageProcessor(13).save_pretrained("plain")
    PatchViTImageProcessor.from_pretrained("plain", do_reduce_labels=True).save_pretrained("reducing")
    mask = np.resize(np.array([0, 1, 2, 150, 255], np.uint8), (8, 8))
    stock = SegformerImageProcessor(size=13, do_reduce_labels=True)
    labels = AutoImageProcessor.from_pretrained("reducing")(noise_image(), mask)["labels"]
    assert torch.equal(labels, stock(noise_image(), mask, return_tensors="pt")["labels"])


def test_a_call_puts_its_tensors_on_the_device():
    batch = PatchViTImageProcessor(8)(noise_image(), np.zeros((8, 8), int), device="meta", return_tensors="pt")
    assert [tensor.device.type for tensor in batch.values()] == ["meta", "meta"]


@pytest.mark.parametrize(
    ("process", "name"),
    [
        (lambda: values(noise_image().convert("RGBA"), do_convert_rgb=False), "do_convert_rgb"),
        (lambda: values(noise_image(), do_convert_rgb=True, num_channels=1), "do_convert_rgb"),
        (lambda: IGPTImageProcessor(COLORS)(noise_image(), do_color_quantize=False), "do_color_quantize"),
        (lambda: QueryDETRImageProcessor()(noise_image(), {"image_id": 0, "annotations": []}), "annotations"),
        (lambda: PatchViTImageProcessor.from_dict({"image_processor_type": "MobileViTImageProcessor"}), "do_flip"),
    ],
)
def test_what_only_a_stock_processor_does_is_refused(process, name):
    with pytest.raises((ValueError, TypeError), match=name):
        process()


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


def test_a_large_mask_is_the_same_when_found_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("hf_vit_igpt.models.mask_resizing._LOGITS_AT_ONCE", 2 * 5 * 11)
    logits = torch.randn(1, 5, 4, 4)
    (found,) = PatchViTImageProcessor().post_process_semantic_segmentation({"logits": logits}, [(9, 11)])
    assert torch.equal(found, torch.nn.functional.interpolate(logits, (9, 11), mode="bilinear")[0].argmax(0))
