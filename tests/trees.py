"""Folders of files from a dict, and what `load_images` makes of them."""

import json
import shlex
import zlib
from pathlib import Path

import numpy as np
from datasets import Image as ImageFeature
from PIL import Image
from tiny import noise_image, save_image

from hf_vit_igpt import load_images
from hf_vit_igpt.cli.commands import add_data_flags
from hf_vit_igpt.cli.parsing import Parser

PHOTO = None
SIDE = 24


def bands(*values):
    """A mask of level bands."""
    return Image.fromarray(np.repeat(np.array(values, np.uint8), SIDE // len(values), 0)[:, None].repeat(SIDE, 1))


def scene(seed, side=96):
    """Smooth, as a photo is."""
    return noise_image(6, 6, seed).resize((side, side), Image.Resampling.BICUBIC)


def each(pattern, items=range(4), content=PHOTO):
    return {pattern.format(item): content for item in items}


def lines(pattern, items=range(4), header=None):
    rows = (pattern.format(*item) if isinstance(item, tuple) else pattern.format(item) for item in items)
    return "".join(f"{row}\n" for row in (*filter(None, [header]), *rows))


def write(files, root="data"):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is PHOTO or isinstance(content, Image.Image):
            save_image(path, content or noise_image(SIDE, SIDE, zlib.crc32(name.encode())))
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), encoding="utf-8")
    return Path(root)


def read(column="label", root="data", **options):
    """For each split, each file's label, or the name of its twin."""
    found = {}
    for name, split in load_images(root, validation_fraction=0, **options).items():
        for kind in {"image", "mask", "degraded"} & set(split.features):
            split = split.cast_column(kind, ImageFeature(decode=False))
        feature = split.features.get(column)
        to_text = getattr(getattr(feature, "feature", feature), "int2str", lambda cell: cell and relative(cell, root))
        found[name] = {relative(row["image"], root): to_text(row.get(column)) for row in split}
    return found


def relative(image, root):
    return Path(image["path"]).relative_to(Path(root).absolute()).as_posix()


def commands_in(error):
    """The words of each command that a refusal prints, after the program's name."""
    return [shlex.split(line)[1:] for line in str(error).split("\n") if line.startswith("  hf-vit-igpt ")]


def _to_options(command):
    parser = Parser()
    parser.add_argument("--task")
    add_data_flags(parser, required=False)
    return {name: value for name, value in parser.read(command[2:]).items() if name != "task"}


def advised(error, flag):
    """The options of `load_images` in the first command of a refusal that uses `flag`."""
    return _to_options(next(command for command in commands_in(error) if flag in command))


def all_advised(error):
    return [_to_options(command) for command in commands_in(error)]


def voc_xml(name="cat"):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    return f"<annotation><object><name>{name}</name>{box}</object></annotation>"
