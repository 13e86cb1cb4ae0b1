"""Which folders of a tree are splits."""

import glob
import shlex
from collections import defaultdict
from pathlib import Path

from ...models.errors import InputError
from ..splits import split_words
from .words import CONTAINER, is_container

# Each image, by the names that lead to it. Wrappers and split folders are dropped from the names as they are found.
Tree = dict[tuple[str, ...], Path]


def by_folder(tree: Tree) -> dict[str | None, Tree]:
    """What lies in each top folder. Images that lie in none are under None."""
    groups: dict[str | None, Tree] = defaultdict(dict)
    for names, file in tree.items():
        groups[names[0] if names[1:] else None][names[1:] or names] = file
    return dict(groups)


def _meaning(folder: str | None) -> tuple[str | None, tuple[str, ...]]:
    """The split that a name such as `val` or `seg_train` stands for, and its other words."""
    splits, others = split_words(folder or "")
    return splits[0] if len(splits) == 1 else None, others


def split_in_path(names: tuple[str, ...]) -> str | None:
    """The split that the innermost of these names stands for, as `val2017` and `instances_val2017.json` do."""
    return next(filter(None, (_meaning(name)[0] for name in reversed(names))), None)


def _split_folders(groups: dict[str | None, Tree]) -> list[str]:
    meanings = {folder: _meaning(folder) for folder in groups if folder and _meaning(folder)[0]}
    others = [rest for _, rest in meanings.values()]
    # `seg_train` is a split beside `seg_test`, but `bullet_train` beside `test_tube` is a class.
    sure = [folder for folder, (_, rest) in meanings.items() if not rest or others.count(rest) > 1]
    # So is `test1` or `test_images` beside `train`, unless another folder means that split.
    splits = [split for split, _ in meanings.values()]
    return [
        folder
        for folder, (split, rest) in meanings.items()
        if folder in sure
        or (splits.count(split) == 1 < len(splits) and all(word in CONTAINER or word.isdecimal() for word in rest))
    ]


def _unwrapped(tree: Tree, split: str | None = None) -> Tree:
    """Archives often unpack to train/train, and train/images is no class either."""
    (name, inner), *others = by_folder(tree).items()
    return _unwrapped(inner, split) if name and not others and (name == split or is_container(name)) else tree


def find_splits(tree: Tree, strict: bool = True) -> dict[str, Tree]:
    """Images outside the split folders are an error if `strict`, and else in no split."""
    groups = by_folder(tree)
    folders = _split_folders(groups)
    # One flat folder named "train" beside "bus" and "car" is a class.
    if len(folders) >= min(2, len(groups)) or any(None not in by_folder(groups[folder]) for folder in folders):
        if strict and (strays := {name: next(iter(groups[name].values())) for name in groups if name not in folders}):
            flag = shlex.join(["--exclude", *(glob.escape(name or file.name) for name, file in strays.items())])
            raise InputError(
                f"{next(iter(strays.values()))} lies outside the split folders ({', '.join(folders)}); move it into "
                f"one, or leave it out with {flag}"
            )
        names = [str(_meaning(folder)[0]) for folder in folders]
        if len(set(names)) == len(names):
            return {name: _unwrapped(groups[folder], folder) for name, folder in zip(names, folders, strict=True)}
        if strict:
            raise InputError(f"two of the folders {', '.join(folders)} mean the same split; keep one, or --exclude one")
        splits: dict[str, Tree] = defaultdict(dict)
        for name, folder in zip(names, folders, strict=True):
            splits[name] |= {("images", folder, *path): file for path, file in groups[folder].items()}
        return splits
    if None in groups:
        return {"train": tree}
    if len(groups) == 1 and None not in by_folder(inner := next(iter(groups.values()))):
        return find_splits(inner, strict)  # the wrapper that unpacking an archive leaves
    if all(len(names) > 2 for names in tree):  # cat/train and cat/test, or images/val and masks/val
        swapped = {(second, first, *rest): file for (first, second, *rest), file in tree.items()}
        if len(_split_folders(by_folder(swapped))) > 1:
            return find_splits(swapped, strict)
    return {"train": _unwrapped(tree)}
