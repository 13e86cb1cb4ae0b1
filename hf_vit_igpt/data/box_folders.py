"""A folder with COCO, Pascal VOC or YOLO annotations, as splits of images and their objects."""

import logging
from collections import defaultdict
from pathlib import Path

from datasets import Dataset, Image

from ..models.errors import InputError
from .box_formats import ImageIndex, read_coco, read_voc, read_yolo
from .files import read_text
from .objects import Annotation, with_objects
from .splits import split_name

logger = logging.getLogger(__name__)


def _split_of_list(file: Path) -> str | None:
    return split_name(file.stem.removeprefix("autosplit_"))  # as Ultralytics names its lists


def _listed_splits(files: list[Path], images: ImageIndex) -> dict[Path, str]:
    """From lists such as train.txt. Those of VOC's other tasks name only some of the images."""
    lists = [file for file in files if file.suffix == ".txt" and (_split_of_list(file) or file.stem == "trainval")]
    lists = [file for file in lists if file.stem not in images.by_name]  # the labels of test.jpg
    lists = [file for file in lists if file.parent.name == "Main"] or lists
    splits: dict[Path, str] = {}
    for file in sorted(lists, key=lambda file: file.stem == "trainval"):
        split = _split_of_list(file)
        for name in filter(None, map(str.strip, read_text(file).splitlines())):
            image = images.find(name, file, split)
            earlier = splits.setdefault(image, split or "train")
            if earlier != split and (split or earlier == "test"):
                raise InputError(f"{file} lists {name}, which is in the {earlier} split too")
    return splits


def read_box_folder(root: Path, files: list[Path], image_files: list[Path]) -> dict[str, Dataset] | None:
    index = ImageIndex(root, image_files)
    reading = read_coco(files, index) or read_voc(files, index) or read_yolo(files, index)
    if reading is None:
        return None
    listed = {} if all(entry.split for entry in reading.entries) else _listed_splits(files, index)
    # Beside a training split, images of no known split may well be held-out ones.
    has_train = any((entry.split or index.split_of(entry.image)) == "train" for entry in reading.entries)
    unnamed = None if listed or has_train else "train"
    found: dict[str, dict[Path, Annotation]] = defaultdict(dict)
    places: dict[Path, str] = {}
    for image, annotation, split in reading.entries:
        if image in places:
            raise InputError(f"{image} is annotated twice, in {places[image]} and {annotation.place}")
        places[image] = annotation.place
        if split := listed.get(image) or split or index.split_of(image) or unnamed:
            found[split][image] = annotation
    if left_out := sorted(set(image_files).difference(*found.values())):
        logger.warning(f"Images with no annotation or split were left out: {len(left_out)}, such as {left_out[0]}")
    splits = {}
    for split, annotations in found.items():
        images = Dataset.from_dict({"image": [str(file.absolute()) for file in annotations]})
        splits[split] = images.cast_column("image", Image()), list(annotations.values())
    return with_objects(splits, reading.box_format, reading.classes)
