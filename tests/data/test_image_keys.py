from pathlib import Path

import numpy as np
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image

from hf_vit_igpt.data.image_keys import image_key, image_keys


def test_every_byte_of_a_file_counts_and_its_name_does_not():
    content = bytes(200_000)
    files = {"a": content, "renamed": content, "start": b"1" + content[1:], "end": content[:-1] + b"1"}
    for name, each in files.items():
        Path(name).write_bytes(each)
    keys = image_keys(Dataset.from_dict({"image": list(files)}).cast_column("image", ImageFeature()))
    assert keys.dtype == np.int64
    assert len(set(keys)) == 3
    assert keys[0] == keys[1] == image_key(Path("a")) == image_key(content) == image_key({"bytes": content})


def test_an_image_in_memory_is_known_by_its_shape_and_colours():
    assert image_key(np.zeros((2, 3), np.uint8)) != image_key(np.zeros((3, 2), np.uint8))
    red, blue = (Image.new("P", (2, 2), colour) for colour in ((255, 0, 0), (0, 0, 255)))
    assert image_key(red) == image_key(red.copy()) != image_key(blue)
