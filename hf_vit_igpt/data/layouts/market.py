"""Market-1501's folders of training images, queries and a gallery, with identity and camera in each name."""

import logging

from ...models.errors import InputError
from ..evidence.folder import Folder
from ..evidence.trees import Tree, by_folder
from ..identities import IDENTITY_AND_CAMERA
from .layout import LABELS, Fit, Layout, Reading, Rows, warn_of_left_out

logger = logging.getLogger(__name__)

_JUNK = -1
_ROLES = {
    **dict.fromkeys(("bounding_box_train", "image_train", "train"), "train"),
    **dict.fromkeys(("query", "image_query"), "query"),
    **dict.fromkeys(("bounding_box_test", "image_test", "gallery"), "gallery"),
}


def _trees(tree: Tree) -> dict[str, Tree]:
    groups = by_folder(tree)
    if len(groups) == 1 and None not in groups and (inner := _trees(next(iter(groups.values())))):
        return inner
    names = {_ROLES[name.lower()]: name for name in groups if name and name.lower() in _ROLES}
    fits = {"query", "gallery"} <= set(names) or names.get("train", "").lower() == "bounding_box_train"
    return {role: groups[name] for role, name in names.items()} if fits else {}


def _rows(tree: Tree, **constants: bool) -> Rows:
    rows = {}
    for file in tree.values():
        if not (match := IDENTITY_AND_CAMERA.match(file.name)):
            raise InputError(f"{file} is not named by identity and camera, as 0001_c3s1_000451_03.jpg is")
        if int(match[1]) != _JUNK:
            rows[file] = {"label": match[1], "camera": int(match[2]), **constants}
    if len(rows) < len(tree):
        logger.info(f"Images of the junk identity {_JUNK} were left out: {len(tree) - len(rows)}")
    return rows


def fit(folder: Folder) -> Fit | None:
    roles = _trees({folder.parts(file): file for file in folder.images})
    return Fit(f"there are folders of {' and '.join(roles)} images", (LABELS,)) if roles else None


def read(folder: Folder, target: str) -> Reading:
    trees = _trees({folder.parts(file): file for file in folder.images})
    if len(trees.keys() & {"query", "gallery"}) == 1:
        raise InputError(f"a query folder and a gallery folder go together, but {folder.root} has only one of them")
    inside = {file for tree in trees.values() for file in tree.values()}
    warn_of_left_out("Images outside those folders", [file for file in folder.images if file not in inside])
    test = _rows(trees.get("query", {}), is_query=True) | _rows(trees.get("gallery", {}), is_query=False)
    return Reading({name: rows for name, rows in (("train", _rows(trees.get("train", {}))), ("test", test)) if rows})


MARKET = Layout("market", fit, read)
