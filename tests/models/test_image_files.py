"""Pixels arrive as they were stored. Files are written by tifffile and imagecodecs, and compared with their arrays."""

import io
import struct
import sys
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from hf_vit_igpt import IGPTImageProcessor, PatchViTImageProcessor
from hf_vit_igpt.models.errors import FileError, InputError
from hf_vit_igpt.models.images import read_header, read_image
from hf_vit_igpt.models.pixel_ranges import fit_pixel_ranges


def noise(bands, dtype=np.uint16, seed=0):
    """Values of the whole range of `dtype`, and the same from 0 to 1."""
    fractions = np.random.default_rng(seed).random((6, 9, bands))
    if dtype == np.float32:
        return fractions.astype(dtype), fractions
    stored = (fractions * np.iinfo(dtype).max).astype(dtype)
    return stored, stored / np.iinfo(dtype).max


def seen(source, num_channels=3, **settings):
    """What a model gets, as (height, width, channels) from 0 to 1."""
    processor = PatchViTImageProcessor(do_resize=False, do_normalize=False, num_channels=num_channels, **settings)
    return processor(source)["pixel_values"][0].permute(1, 2, 0).numpy()


def assert_near(found, expected, atol=1e-6):
    np.testing.assert_allclose(found, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 7])
def test_a_tiff_gives_every_band_in_every_layout(dtype, bands, caplog):
    stored, expected = noise(bands, dtype)
    kind = {"photometric": "rgb" if bands >= 3 else "minisblack"}
    kind["extrasamples"] = ["unspecified"] * (bands - (3 if bands >= 3 else 1))
    for options in (
        {},
        {"byteorder": ">", "compression": "lzw", "predictor": True},
        {"tile": (16, 16), "bigtiff": True},
    ):
        for layout, array in (("contig", stored), ("separate", stored.transpose(2, 0, 1))):
            tifffile.imwrite("a.tif", array.squeeze(), planarconfig=layout if bands > 1 else None, **kind, **options)
            assert_near(seen("a.tif", bands), expected)
            assert read_image(Path("a.tif").read_bytes()).shape == (bands, 6, 9)
    assert not caplog.text


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_white_is_zero_is_no_negative(dtype):
    stored, fractions = noise(1, dtype)
    tifffile.imwrite("a.tif", stored[..., 0], photometric="miniswhite")
    assert_near(seen("a.tif", 1), 1 - fractions)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_only_a_declared_alpha_band_is_transparency(dtype):
    stored, fractions = noise(4, dtype)
    opacity = fractions[..., 3:]
    over_white = fractions[..., :3] * opacity + 1 - opacity
    tifffile.imwrite("straight.tif", stored, photometric="rgb", extrasamples=["unassalpha"])
    assert_near(seen("straight.tif"), over_white, 0.003)
    premultiplied = np.dstack([stored[..., :3] * opacity, stored[..., 3]]).round().astype(dtype)
    tifffile.imwrite("premultiplied.tif", premultiplied, photometric="rgb", extrasamples=["assocalpha"])
    assert_near(seen("premultiplied.tif"), over_white, 0.008)
    tifffile.imwrite("infrared.tif", stored, photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(InputError, match=r"infrared\.tif: it has 4 channels"):
        seen("infrared.tif")


def test_pages_are_refused_unless_they_are_channels_or_thumbnails():
    stored, expected = noise(3, np.uint8)
    planes = stored.transpose(2, 0, 1)
    tifffile.imwrite("stack.tif", planes, photometric="minisblack")
    tifffile.imwrite("volume.tif", planes, photometric="minisblack", volumetric=True)
    tifffile.imwrite("slices.tif", planes, imagej=True, metadata={"axes": "ZYX"})
    for name in ("stack.tif", "volume.tif", "slices.tif"):
        with pytest.raises(FileError, match=f"{name}: it has 3 pages"):
            seen(name)
    tifffile.imwrite("imagej.tif", planes, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite("ome.tif", planes, ome=True, photometric="minisblack", metadata={"axes": "CYX"})
    with tifffile.TiffWriter("thumbnail.tif") as writer:
        writer.write(stored)
        writer.write(stored[::3, ::3], subfiletype=1, photometric="rgb")
    for name in ("imagej.tif", "ome.tif", "thumbnail.tif"):
        assert_near(seen(name), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_png(orientation):
    stored, _ = noise(3, np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save("a.png", exif=exif)
    tifffile.imwrite("a.tif", stored.astype(np.uint16) * 257, extratags=[(0x0112, "H", 1, orientation)])
    upright = ImageOps.exif_transpose(Image.open("a.png"))
    for name in ("a.tif", "a.png"):
        assert_near(seen(name), np.array(upright) / 255)
        header = read_header(name)
        assert (header.width, header.height) == upright.size


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_a_png_keeps_all_sixteen_bits(bands):
    stored, expected = noise(bands)
    assert_near(seen(imagecodecs.png_encode(stored), bands), expected)


def test_a_tiff_that_is_cut_short_names_its_file():
    for dtype in (np.uint8, np.uint16):
        tifffile.imwrite("whole.tif", noise(3, dtype)[0])
        for length in (6, 30, -20):
            Path("cut.tif").write_bytes(Path("whole.tif").read_bytes()[:length])
            with warnings.catch_warnings(action="ignore"), pytest.raises(FileError, match=r"cut\.tif"):
                read_image("cut.tif")


def test_a_header_is_read_without_the_pixels():
    content = imagecodecs.png_encode(noise(3, np.uint8)[0])
    assert read_header(content[:-60]).num_values == 6 * 9 * 3


def test_bands_count_towards_the_limit_on_pixels(monkeypatch):
    tifffile.imwrite("a.tif", noise(40)[0], photometric="minisblack", planarconfig="contig")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(FileError, match="more than 200 pixels"):
        read_image("a.tif")


def test_without_tifffile_plain_files_are_read_and_others_say_what_they_need(monkeypatch):
    for name, (stored, _) in {"plain.tif": noise(3, np.uint8), "grey.tif": noise(1), "deep.tif": noise(3)}.items():
        tifffile.imwrite(name, stored.squeeze())
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert seen(["plain.tif", "grey.tif"]).shape == (6, 9, 3)
    with pytest.raises(FileError, match=r"deep\.tif: .*pip install tifffile"):
        seen("deep.tif")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_no_number_names_its_file(value):
    stored, _ = noise(1, np.float32)
    stored[2, 3] = value
    tifffile.imwrite("tile5.tif", stored[..., 0])
    with pytest.raises(FileError, match=r"tile5\.tif: it has NaN"):
        seen("tile5.tif", do_rescale=False)


def profile_with_red_and_blue_swapped():
    """An sRGB profile in which the names of the red and the blue primary are exchanged."""
    content = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = content.index(b"rXYZ"), content.index(b"bXYZ")
    struct.pack_into("c", content, red, b"b")
    struct.pack_into("c", content, blue, b"r")
    return bytes(content)


def test_a_files_colour_profile_is_converted_and_a_pil_images_is_not():
    stored, fractions = noise(3, np.uint8)
    profile = profile_with_red_and_blue_swapped()
    for name in ("a.png", "a.tif", "a.webp"):
        Image.fromarray(stored).save(name, icc_profile=profile, lossless=True)
        assert_near(seen(name), fractions[..., ::-1], 0.005)
        assert_near(seen(Image.open(name)), fractions)
    deep, fractions = noise(3)
    tifffile.imwrite("deep.tif", deep, iccprofile=profile)
    assert_near(seen("deep.tif"), fractions[..., ::-1], 0.008)


@pytest.mark.parametrize("profile", [b"damaged", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_profile_that_is_srgb_or_unusable_changes_nothing(profile, mode):
    image = Image.fromarray(noise(3, np.uint8)[0]).convert(mode)
    file = io.BytesIO()
    image.save(file, "TIFF", icc_profile=profile)
    np.testing.assert_array_equal(seen(file.getvalue()), seen(image))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "outlier"),
    [(np.uint16, 0, 4095, 65535), (np.int16, -1000, 3000, -32768), (np.float32, 280, 320, -3e38)],
)
def test_a_fitted_range_spans_the_data_and_not_its_outliers(dtype, low, high, outlier):
    names = [f"{index}.tif" for index in range(8)]
    fractions = np.random.default_rng(0).random((8, 20, 20))
    fractions[0, 0, :2] = 0, 1
    stored = (low + fractions * (high - low)).astype(dtype)
    stored[1, :15] = outlier
    for name, image in zip(names, stored, strict=True):
        tifffile.imwrite(name, image)
    ranges = fit_pixel_ranges([*names, noise(3, np.uint8)[0], b"no image"])
    assert ranges == {"float" if dtype == np.float32 else "integer": [low, high]}

    PatchViTImageProcessor(20, pixel_ranges=ranges, num_channels=1, do_normalize=False).save_pretrained("saved")
    found = PatchViTImageProcessor.from_pretrained("saved")([names[0], stored[0], names[1]])["pixel_values"][:, 0]
    assert_near(found[:2], [fractions[0]] * 2, 1e-3)
    assert (found[2, :15] == (outlier > high)).all()
    tokens = IGPTImageProcessor([0, 255], 20, pixel_ranges=ranges)(names[0])["input_ids"]
    assert (tokens.numpy().reshape(20, 20) == (fractions[0] > 0.5)).mean() > 0.99


def test_small_bright_objects_stay_within_the_range():
    images = np.random.default_rng(0).integers(90, 110, (20, 100, 100)).astype(np.uint16)
    images[:2, 50:53, 50:53] = np.arange(3000, 3018).reshape(2, 3, 3)
    assert fit_pixel_ranges(images) == {"integer": [90, 3017]}


def test_an_image_on_another_scale_than_the_training_images_is_refused():
    Image.fromarray(np.arange(0, 65536, 16, dtype=np.uint16).reshape(64, 64)).save("sixteen.png")
    with pytest.raises(InputError, match=r"sixteen\.png: .*training images run from 0 to 4095"):
        seen("sixteen.png", pixel_ranges={"integer": [0, 4095]})
