"""CUB-200-2011: class folders, `images.txt` that numbers the images, and `train_test_split.txt` with 1 for training."""

from pathlib import Path

from ..files import read_text
from ..folders.folder import Folder
from ..folders.paired_files import find_masks
from ..options import LABELS
from .layout import Layout, LayoutMatch


def _read_numbered(file: Path) -> dict[str, str]:
    lines = (line.strip().partition(" ") for line in read_text(file).splitlines())
    return {number: value for number, _, value in lines if value}


def read(folder: Folder, target: str) -> LayoutMatch | None:
    split_file = next((file for file in folder.others if file.name == "train_test_split.txt"), None)
    if split_file is None or split_file.with_name("images.txt") not in folder.others:
        return None
    image_file = split_file.with_name("images.txt")
    masks = find_masks(folder).files
    match = LayoutMatch(
        f"{folder.relative(image_file)} numbers the images, as in CUB", accounted={*folder.others, *masks}
    )
    is_training = _read_numbered(split_file)
    for number, name in _read_numbered(image_file).items():
        image = folder.find_image(name, image_file, masks)
        if image is None:
            match.reject(None, f"{image_file} lists an image {name!r} that is not there")
        elif is_training.get(number) not in ("0", "1"):
            match.reject(image, f"{split_file} has no 0 or 1 for the image {number}")
        else:
            match.rows[image] = {"label": image.parent.name}
            match.subsets[image] = "train" if is_training[number] == "1" else "test"
    return match


CUB = Layout("cub", (LABELS,), read, is_one_dataset=True)
