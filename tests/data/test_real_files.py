"""Images and folders as people really keep them."""

import io
import os
import shutil
import struct
import tempfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from datasets import Image as ImageFeature
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from PIL import Image
from tiny import igpt_processor, noise_image, save_image, vit_config, write_class_folders

from hf_vit_igpt import IGPTConfig, InputError, PatchViTImageProcessor, PatchViTModel, load_images
from hf_vit_igpt.data.augmentation import Augmentation, Augmenter
from hf_vit_igpt.data.rows import ImageRows
from hf_vit_igpt.models.images import read_image

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)
CROPPING = PatchViTImageProcessor({"shortest_edge": 256}, do_center_crop=True, crop_size=(56, 224))


def names_of(split):
    return sorted(split.features["label"].names[index] for index in split["label"])


@pytest.mark.parametrize("suffix", ["jpg", "PNG", "webp", "bmp", "gif", "tiff", "avif"])
def test_every_format_gives_its_image_upright(suffix):
    upright = np.kron([[[200, 30, 30], [30, 30, 200]]], np.ones((32, 32, 1))).astype(np.uint8)
    image, exif = Image.fromarray(upright), Image.Exif()
    if suffix not in ("bmp", "gif"):
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    Path("photos").mkdir()
    options = {} if suffix == "tiff" else {"quality": 100}
    image.save(f"photos/1.{suffix}", exif=exif, **options)
    split = load_images("photos")["train"]
    by_path = read_image(f"photos/1.{suffix}", 3)
    assert np.abs(by_path.permute(1, 2, 0).numpy() - upright.astype(int)).mean() < 5
    for other in (ImageRows(split)[0].image, split[0]["image"], Image.open(f"photos/1.{suffix}")):
        assert torch.equal(read_image(other, 3), by_path)


@quick
@given(
    st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"]),
    st.integers(1, 12),
    st.integers(1, 12),
    st.integers(0, 99),
)
def test_every_mode_and_size_reads_as_pillow_shows_it_over_white(mode, height, width, seed):
    image = noise_image(height, width, seed).convert(mode)
    if mode.endswith("A"):
        image.putalpha(noise_image(height, width, seed + 1).convert("L"))
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    file = io.BytesIO()
    image.save(file, "TIFF")
    pixels = read_image({"bytes": file.getvalue()}, 3)
    assert np.abs(pixels.permute(1, 2, 0).numpy().astype(int) - np.array(shown)).max() <= 1
    assert torch.equal(read_image(image, 3), pixels)
    assert torch.equal(read_image(pixels, 3), pixels)
    assert torch.equal(read_image(pixels.permute(1, 2, 0).numpy(), 3), pixels)


@quick
@given(st.sampled_from([1, 2, 3, 7, 50_000]), st.integers(1, 5), st.booleans())
def test_any_shape_however_thin_is_framed_and_augmented(long, short, upright):
    image = Image.new("RGB", (short, long) if upright else (long, short), (60, 60, 60))
    for processor in (CROPPING, PatchViTImageProcessor(8), igpt_processor()):
        pixels = processor.read(image)
        for frame in (
            processor.resize_and_crop(pixels),
            Augmenter(Augmentation(min_crop_area=0.1), processor)(pixels)[0],
        ):
            assert frame.shape[1:] == processor.output_size
            assert frame.unique().tolist() == [60]


CLASS_NAMES = st.sampled_from(["cat", "Big Dog", "007", "NA", "None", "é", "猫", "a.b", "[x]", "10", "9", "a*"])
FILE_NAMES = st.sampled_from(["1.png", "A B.JPG", "deep/er/2.webp", "ü.Jpeg", "strain_1.png", "latest/3.bmp"])
CLASSES = st.dictionaries(CLASS_NAMES, st.sets(FILE_NAMES, min_size=1, max_size=3), min_size=2, max_size=3)
SPLITS = {"Train": "train", "val": "validation", "TEST": "test"}


@settings(quick, max_examples=15)
@given(
    st.one_of(
        st.fixed_dictionaries({".": CLASSES}), st.dictionaries(st.sampled_from(list(SPLITS)), CLASSES, min_size=1)
    ),
    st.booleans(),
)
def test_any_tree_gives_every_image_once_with_its_folders_name(tree, zipped):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "my photos")
        for split, classes in tree.items():
            for name, files in classes.items():
                for file in (*files, "._1.png", ".ipynb_checkpoints/1.png"):
                    save_image(root / split / name / file)
                (root / split / name / "Thumbs.db").touch()
        save_image(root / "__MACOSX" / "cat" / "1.png")
        source = shutil.make_archive(f"{scratch}/archive", "zip", scratch, root.name) if zipped else root
        try:
            splits = load_images(source, validation_fraction=0)
        except InputError as refusal:  # an ambiguous tree is refused with a command, and does not count as an example
            if "hf-vit-igpt inspect" not in str(refusal):
                raise
            reject()
        found = {name: names_of(split) for name, split in splits.items()}
    assert found == {
        SPLITS.get(split, "train"): sorted(name for name, files in classes.items() for _ in files)
        for split, classes in tree.items()
    }


def test_links_are_followed_once_and_accents_match_across_systems(tmp_path):
    write_class_folders(tmp_path / "elsewhere", 2)
    for split, form in (("train", "NFC"), ("test", "NFD")):
        Path("photos", split).mkdir(parents=True)
        Path("photos", split, unicodedata.normalize(form, "café")).symlink_to(tmp_path / "elsewhere" / "dark")
    Path("elsewhere/dark/loop").symlink_to(tmp_path / "elsewhere" / "dark")
    assert [names_of(split) for split in load_images("photos", validation_fraction=0).values()] == [["café"] * 2] * 2


def test_a_changed_zip_is_read_anew_and_a_broken_one_is_named():
    for count in (1, 3):
        shutil.make_archive("photos", "zip", write_class_folders(Path("photos"), count))
        assert len(load_images("photos.zip", validation_fraction=0)["train"]) == 2 * count
    os.truncate("photos.zip", 500)
    with pytest.raises(ValueError, match=r"cannot unpack .*photos\.zip"):
        load_images("photos.zip")


def test_nothing_is_left_out_without_a_word(cli):
    for name in ("train/cat/1.png", "train/cat/2.png", "train/dog/1.png", "test/Dog/1.png", "test/cat/3.png"):
        save_image(Path("photos", name))
    Path("photos/train/bird").mkdir()
    shutil.copy("photos/train/cat/1.png", "photos/train/cat/download")
    log = cli(
        "train", "classification", "--model", "vit-nano", "--data", "photos", "--output_dir", "run", "--max_steps", 1
    ).log
    for words in ("bird holds no images", "1, such as photos/train/cat/download", "cannot be learned: Dog"):
        assert words in log


@pytest.fixture
def with_bad_files():
    for index in range(5):
        whole = save_image(Path(f"photos/{index % 2}/{index}.jpg"), noise_image(64, 64, index)).read_bytes()
    Path("photos/0/cut.jpg").write_bytes(whole[: len(whole) // 2])
    Path("photos/1/empty.jpg").touch()
    return Path("photos")


def test_bad_files_are_named_or_skipped_and_listed(cli, with_bad_files):
    command = (
        "train",
        "classification",
        "--model",
        "vit-nano",
        "--data",
        "photos",
        "--output_dir",
        "run",
        "--max_steps",
        1,
    )
    error = cli(*command, fails=True).error
    assert "cut.jpg" in error or "empty.jpg" in error
    log = cli(*command, "--skip_bad_images").log
    assert all(words in log for words in ("cut.jpg", "empty.jpg", "Skipped 2 of the 7", "train: 3 images"))


def test_a_stream_skips_bad_files_too(with_bad_files, caplog):
    files = [{"bytes": file.read_bytes(), "path": file.name} for file in with_bad_files.rglob("*.jpg")]
    stream = Dataset.from_dict({"image": files}).cast_column("image", ImageFeature()).to_iterable_dataset()
    assert len(list(load_images(stream, validation_fraction=0, skip_bad_images=True)["train"])) == 5
    assert "cut.jpg" in caplog.text


def test_a_damaged_exif_block_does_not_cost_the_image():
    noise_image().save("odd.jpg", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    with pytest.warns(UserWarning, match="EXIF"):
        assert read_image("odd.jpg").shape == (3, 8, 8)


def test_input_past_a_limit_is_refused_before_it_is_decoded(cli, classifier):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0))
    Path("vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    assert "vast.png: it has more than 300,000,000 pixels" in cli("predict", classifier, "vast.png", fails=True).error
    with pytest.raises(ValueError, match="limit is 16384"):
        IGPTConfig(image_size=224)
    with pytest.raises(ValueError, match="limit is 65536"):
        PatchViTModel(vit_config())(torch.zeros(1, 3, 1, 1).expand(1, 3, 40_000, 40_000))
    with pytest.raises(ValueError, match="too thin"):
        PatchViTImageProcessor({"shortest_edge": 224})(Image.new("L", (1, 50_000)))
