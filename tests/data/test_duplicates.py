import io
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image, ImageDraw, ImageEnhance
from skimage import data as photos
from trees import scene

from hf_vit_igpt.data import duplicate_search
from hf_vit_igpt.data.duplicate_search import find_duplicates
from hf_vit_igpt.data.neighbors import find_neighbors


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def encode(image, file_format="BMP", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def dataset_of(images):
    """From paths, files' bytes or PIL images."""
    cells = [encode(image) if isinstance(image, Image.Image) else image for image in images]
    return Dataset.from_dict({"image": cells}).cast_column("image", ImageFeature())


def groups_of(*images):
    return find_duplicates([dataset_of(images)]).groups.tolist()


def marked(image, left, top, color=(0, 0, 0)):
    copy = image.copy()
    ImageDraw.Draw(copy).rectangle((left, top, left + 4, top + 4), color)
    return copy


def brighten(image, factor):
    return ImageEnhance.Brightness(image).enhance(factor)


EDITS = {
    "halved": lambda image: image.resize((256, 256)),
    "squashed": lambda image: image.resize((100, 60)),
    "recompressed": lambda image: encode(image, "JPEG", quality=40),
    "brightened": lambda image: brighten(image, 1.3),
    "gamma": lambda image: image.point(lambda level: 255 * (level / 255) ** 0.7),
    "grey": lambda image: image.convert("L"),
    "cropped": lambda image: image.crop((8, 6, 508, 512)),
    "12 bits": lambda image: encode(Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16), "PNG"),
    "all at once": lambda image: encode(brighten(image.resize((200, 200)), 1.15), "JPEG", quality=70),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_photo_is_a_copy(edit):
    photo = Image.fromarray(photos.astronaut())
    assert groups_of(photo, scene(0), EDITS[edit](photo)) == [0, 1, 0]


def test_a_fixed_cameras_images_differ_by_one_small_mark_and_their_copies_are_still_found():
    background = scene(0, 200).point(lambda level: 100 + level // 2)
    shots = [background, *(marked(background, 20 * index, 90) for index in range(1, 9))]
    copies = [encode(shot, "JPEG", quality=85) for shot in shots]
    assert groups_of(*shots, *copies) == 2 * list(range(9))


def test_one_shape_in_two_colours_is_two_images():
    discs = [Image.new("RGB", (32, 32), "white") for _ in range(2)]
    for disc, color in zip(discs, [(200, 60, 60), (40, 140, 60)], strict=True):  # equally bright
        ImageDraw.Draw(disc).ellipse((6, 6, 26, 26), color)
    assert groups_of(*discs) == [0, 1]


def test_blank_tiny_and_unreadable_images_have_only_exact_copies():
    black, grey = Image.new("L", (32, 32)), Image.new("L", (32, 32), 90)
    tiny = scene(0, 8)
    assert groups_of(black, encode(black, "PNG"), grey, tiny, brighten(tiny, 0.5), b"a", b"b") == [0, 0, 1, 2, 3, 4, 5]


def test_the_frames_of_a_clip_are_one_group_although_each_is_nearest_to_a_few():
    frames = []
    for clip in range(2):
        view = scene(clip, 64)
        shifts = [0.5 * (frame // 6) + 0.02 * frame for frame in range(30)]
        frames += [view.resize((32, 32), box=(shift, 0, shift + 56, 56)) for shift in shifts]
    assert groups_of(*frames) == [0] * 30 + [1] * 30


def test_the_cache_serves_the_same_images_in_any_order_and_nothing_else(cache, monkeypatch):
    for name, image in {"a.bmp": scene(0), "b.bmp": brighten(scene(0), 0.9), "c.bmp": scene(1)}.items():
        image.save(name)
    assert groups_of("a.bmp", "b.bmp", "c.bmp") == [0, 0, 1]
    with monkeypatch.context() as patch:
        patch.delattr(duplicate_search, "read_fingerprints")
        assert find_duplicates([dataset_of(["c.bmp"]), dataset_of(["b.bmp", "a.bmp"])]).groups.tolist() == [0, 1, 1]

    (saved,) = cache.rglob("*.npz")
    saved.write_bytes(saved.read_bytes()[:100])
    assert groups_of("a.bmp", "b.bmp", "c.bmp") == [0, 0, 1]

    Path("b.bmp").write_bytes(encode(brighten(scene(1), 0.9)))  # the same name and size
    assert groups_of("a.bmp", "b.bmp", "c.bmp") == [0, 1, 1]


@pytest.mark.parametrize("leaf_size", [1000, 50])
def test_the_trees_find_the_neighbours_that_comparing_every_pair_does(leaf_size):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(100, 64)).repeat(4, axis=0) + 0.05 * rng.normal(size=(400, 64))
    groups = np.arange(400) // 2
    products = np.where(groups[:, None] == groups, -np.inf, vectors @ vectors.T)
    neighbors, _ = find_neighbors(vectors, groups, 2, leaf_size)
    assert np.array_equal(neighbors, np.argsort(-products)[:, :2])
