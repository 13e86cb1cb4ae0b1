"""Which folders of a tree are splits."""

from collections import defaultdict
from pathlib import Path

from ..models.errors import InputError
from .splits import split_words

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
    return [folder for folder, (_, rest) in meanings.items() if not rest or others.count(rest) > 1]


def _unwrapped(folder: str, tree: Tree) -> Tree:
    """Archives often unpack to train/train."""
    groups = by_folder(tree)
    return groups[folder] if list(groups) == [folder] else tree


def find_splits(tree: Tree) -> dict[str, Tree]:
    groups = by_folder(tree)
    folders = _split_folders(groups)
    # One flat folder named "train" beside "bus" and "car" is a class.
    if len(folders) >= min(2, len(groups)) or any(None not in by_folder(groups[folder]) for folder in folders):
        if stray := [next(iter(files.values())) for folder, files in groups.items() if folder not in folders]:
            raise InputError(
                f"{stray[0]} lies outside the split folders ({', '.join(folders)}); move it into one, or away"
            )
        names = [str(_meaning(folder)[0]) for folder in folders]
        if len(set(names)) < len(names):
            raise InputError(f"two of the folders {', '.join(folders)} mean the same split; keep one")
        return {name: _unwrapped(folder, groups[folder]) for name, folder in zip(names, folders, strict=True)}
    if None in groups:
        return {"train": tree}
    if len(groups) == 1 and None not in by_folder(inner := next(iter(groups.values()))):
        return find_splits(inner)  # the wrapper that unpacking an archive leaves
    if all(len(names) > 2 for names in tree):  # cat/train and cat/test, or images/val and masks/val
        swapped = {(second, first, *rest): file for (first, second, *rest), file in tree.items()}
        if len(_split_folders(by_folder(swapped))) > 1:
            return find_splits(swapped)
    return {"train": tree}
