"""iGPT's defaults keep transparency, size and colours."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import BLOCKS, noise_image

from hf_vit_igpt import IGPTImageProcessor, InputError, export, sample

COLORS = np.array([[9, 9, 9, 0], [0, 0, 0, 255], [255, 255, 255, 255], [200, 30, 30, 128]], np.uint8)
CLEAN_COLORS = {(0, 0, 0, 0), *map(tuple, COLORS[1:].tolist())}


def sprite(seed, height=20, width=24):
    """A palette file with an opacity for each entry, which Pillow warns of when it converts one to RGB."""
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 4, (height, width), np.uint8))
    image.putpalette(COLORS[:, :3].tobytes())
    image.info["transparency"] = COLORS[:, 3].tobytes()
    return image


def colors_of(image):
    return set(map(tuple, np.array(image.convert("RGBA")).reshape(-1, 4).tolist()))


def test_a_run_keeps_the_art_and_says_so(cli):
    Path("art").mkdir()
    for index in range(20):
        sprite(index, height=20 - index % 2).save(f"art/{index}.png")
    flags = [part for name, value in BLOCKS.items() for part in (f"--{name}", value)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Palette images")
        run = cli("train", "next-pixel", "--data", "art", "--output_dir", "run", "--max_steps", 2, *flags)
    assert "20x24 pixels, in 4 colours with transparency" in run.log
    assert "by nearest neighbours" in run.log
    assert "the palette is exact" in run.log

    samples = sample("run", "sheet.png", complete=["art/0.png"], num_images=1, animation="sheet.gif")
    assert colors_of(samples.images[0]) == CLEAN_COLORS
    assert colors_of(Image.open("sheet.png")) > CLEAN_COLORS
    with Image.open("sheet.gif") as animation:
        animation.seek(animation.n_frames - 1)
        is_shown = np.array(animation.convert("RGBA"))[..., 3] > 0
    np.testing.assert_array_equal(is_shown, np.array(Image.open("sheet.png"))[..., 3] >= 128)
    sample("run", "sheet.jpg", num_images=1)
    assert min(Image.open("sheet.jpg").getpixel((0, 0))) > 200
    with pytest.raises(InputError, match="pixel_order"):
        export("run", "stock", to="transformers")


def test_pixel_art_is_never_blended_and_photos_are():
    art = IGPTImageProcessor.fit([sprite(0, 50, 50)], num_colors=64, size=32)
    assert set(map(tuple, art.palette)) == CLEAN_COLORS
    assert IGPTImageProcessor.fit([noise_image(50, 50)], 4, size=32).resample == Image.Resampling.BILINEAR


def test_an_exact_palette_has_even_a_colour_of_one_pixel():
    images = np.zeros((2000, 32, 32, 3), np.uint8)  # ten times the pixels that k-means would sample
    images[np.arange(10) * 199, 3, 4, 0] = np.arange(10) + 1
    assert IGPTImageProcessor.fit(images, num_colors=11).palette == [[red, 0, 0] for red in range(11)]


def test_a_learned_palette_keeps_clear_pixels_clear_and_opaque_ones_opaque():
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (4, 32, 32, 4), np.uint8)
    images[..., 3] = random.choice([0, 20, 240, 255], (4, 32, 32), p=[0.01, 0.1, 0.1, 0.79])
    opacities = [color[3] for color in IGPTImageProcessor.fit(images, num_colors=12).palette]
    assert (len(opacities), opacities.count(0), opacities.count(255)) == (12, 1, 9)


def test_smooth_resizing_gives_an_edge_no_dark_fringe():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:, :3] = 255
    processor = IGPTImageProcessor(color_channels=4, size=4)
    (resized,) = processor.decode(processor(pixels)["input_ids"])
    *color, opacity = resized.getpixel((1, 0))
    assert color == [255, 255, 255]
    assert 0 < opacity < 255
