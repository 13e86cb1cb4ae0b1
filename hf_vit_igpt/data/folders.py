"""Folders of images: class folders, split folders, a metadata table, or `images/` beside `masks/`."""

import logging
from collections import defaultdict
from pathlib import Path

from datasets import Dataset, Image

from .files import UNREADABLE_SUFFIXES, is_picture
from .metadata import METADATA_NAMES, read_metadata
from .splits import split_name

logger = logging.getLogger(__name__)


def read_folder(root: Path, files: list[Path]) -> dict[str, Dataset]:
    pictures = list(filter(is_picture, files))
    if unreadable := [file for file in pictures if file.suffix.lower() in UNREADABLE_SUFFIXES]:
        kind = unreadable[0].suffix[1:].upper()
        raise ValueError(f"cannot read {kind} files such as {unreadable[0]}; convert them to JPEG or PNG")
    if not pictures:
        raise ValueError(f"{root} holds no images")
    tables = [file for file in files if file.name.lower() in METADATA_NAMES]
    if others := sorted(set(files) - {*pictures, *tables, root / "id2label.json"}):
        logger.info(f"Files that are not images were left out: {len(others)}, such as {others[0]}")

    columns = read_metadata(tables, pictures) if tables else {}
    splits = {}
    for name, (folder, members) in _split_folders(root, pictures).items():
        if tables:
            rows = [columns[file] for file in members if file in columns]
            keys = dict.fromkeys(key for row in columns.values() for key in row)
            content = {key: [row.get(key) for row in rows] for key in keys}
        else:
            content = _masked_images(folder, members) or _labelled_by_folder(folder, members)
        dataset = Dataset.from_dict(content)
        for column in {"image", "mask"} & set(content):
            dataset = dataset.cast_column(column, Image())
        splits[name] = dataset
    return splits


def _by_subfolder(folder: Path, files: list[Path]) -> dict[str | None, list[Path]]:
    """The files under each of the folder's subfolders; those that lie in the folder itself are under None."""
    groups = defaultdict(list)
    for file in files:
        first, *rest = file.parts[len(folder.parts) :]
        groups[first if rest else None].append(file)
    return groups


def _split_folders(root: Path, pictures: list[Path]) -> dict[str, tuple[Path, list[Path]]]:
    groups = _by_subfolder(root, pictures)
    splits = {name: (root / name, files) for name, files in groups.items() if name and split_name(name)}
    if len(splits) == len(groups):
        return splits
    if len(groups) == 1 and (only := next(iter(groups))) and None not in _by_subfolder(root / only, pictures):
        return _split_folders(root / only, pictures)  # the wrapper that unpacking an archive leaves
    # One flat folder named "train" beside "bus" and "car" is a class.
    if len(splits) > 1 or any(None not in _by_subfolder(*split) for split in splits.values()):
        stray = next(files[0] for name, files in groups.items() if name not in splits)
        raise ValueError(f"{stray} lies outside the split folders ({', '.join(splits)}); move it into one, or away")
    return {"train": (root, pictures)}


def _labelled_by_folder(folder: Path, pictures: list[Path]) -> dict[str, list]:
    groups = _by_subfolder(folder, pictures)
    content: dict[str, list] = {"image": [str(file.absolute()) for files in groups.values() for file in files]}
    if set(groups) != {None}:
        content["label"] = [name for name, files in groups.items() for _ in files]
    return content


def _masked_images(folder: Path, pictures: list[Path]) -> dict[str, list] | None:
    groups = {(name or "").lower(): (name or "", files) for name, files in _by_subfolder(folder, pictures).items()}
    if not {"images", "masks"} <= set(groups):
        return None
    by_stem: dict[str, dict[Path, Path]] = {"images": {}, "masks": {}}
    for kind, found in by_stem.items():
        name, files = groups.pop(kind)
        for file in files:
            if (twin := found.setdefault(file.relative_to(folder / name).with_suffix(""), file)) != file:
                raise ValueError(f"{twin} and {file} differ only in their extension, so they cannot be paired")
    images, masks = by_stem.values()
    if unpaired := sorted(images.keys() ^ masks.keys()):
        lacking = "mask" if unpaired[0] in images else "image"
        raise ValueError(
            f"{(images | masks)[unpaired[0]]} has no {lacking} of the same name ({len(unpaired)} unpaired)"
        )
    for _, files in groups.values():
        logger.warning(f"Pictures outside images/ and masks/ were left out: {len(files)}, such as {files[0]}")
    return {
        "image": [str(file.absolute()) for file in images.values()],
        "mask": [str(masks[stem].absolute()) for stem in images],
    }
