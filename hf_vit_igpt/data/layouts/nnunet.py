"""nnU-Net: `imagesTr/CASE_0000.png` with the mask `labelsTr/CASE.png`, and the test split in `imagesTs` and `labelsTs`.

The number after a case is its channel. `dataset.json` gives the id of each class.
"""

import re

from ..files import read_json
from ..folders.folder import Folder, LayoutError, Remedy
from ..label_maps import LabelMap, to_class_name
from ..options import MASKS
from .layout import Layout, LayoutMatch

_MASK_FOLDER_OF = {"imagesTr": "labelsTr", "imagesTs": "labelsTs"}
_CASE_AND_CHANNEL = re.compile(r"(.+)_(\d{4})")


def _read_label_map(folder: Folder, match: LayoutMatch) -> LabelMap | None:
    file = next((file for file in folder.others if file.name == "dataset.json"), None)
    if file is None:
        return None
    content = read_json(file)
    ids = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(ids, dict) or not all(str(index).isdecimal() for index in ids.values()):
        raise LayoutError(
            f"{file} must give each class one id under `labels`", folder.ignoring([file], "To go by the masks' ids")
        )
    match.accounted.add(file)
    return LabelMap(str(file), {str(index): to_class_name(name, file) for name, index in ids.items()}, is_sure=True)


def read(folder: Folder, target: str) -> LayoutMatch | None:
    masks = {file.with_suffix(""): file for file in folder.unexcluded if file.parent.name in _MASK_FOLDER_OF.values()}
    match = LayoutMatch("the folders are those of nnU-Net", accounted=set(masks.values()))
    for image in folder.images:
        name = _CASE_AND_CHANNEL.fullmatch(image.stem)
        if name is None or image.parent.name not in _MASK_FOLDER_OF:
            continue
        case, channel = name.groups()
        mask = masks.get(image.parent.with_name(_MASK_FOLDER_OF[image.parent.name]) / case)
        if mask and channel != "0000":
            raise LayoutError(
                f"{image} is a further channel of {case}, and a model takes one file for each image",
                Remedy("To use the first channel alone", {"include": ["*_0000.*"]}),
            )
        if mask:
            match.rows[image] = {"mask": mask}
    if not match.rows:
        return None
    if not (folder.options.include or folder.options.exclude):
        for orphan in sorted(match.accounted - {row["mask"] for row in match.rows.values()}):
            match.reject(None, f"{orphan} has no image of the same name")
    match.label_map = _read_label_map(folder, match)
    return match


NNUNET = Layout("nnunet", (MASKS,), read, is_one_dataset=True)
