"""MVTec AD: `train/good/`, `test/DEFECT/` and the defects' masks in `ground_truth/DEFECT/`. Folders are labels.

Only anomaly detection reads the masks. It also takes the layout without them, and other names for `good`.
"""

from pathlib import Path

from ..anomalies import is_good_name
from ..folders.folder import Folder, LayoutError, Remedy
from ..options import ANOMALIES, LABELS
from .layout import Layout, LayoutMatch

_SPLIT_FOLDERS = ("train", "validation", "val", "test")


def _add_masks(match: LayoutMatch, masks: list[Path]) -> None:
    """The mask of `test/crack/007.jpg` is `ground_truth/crack/007_mask.png`, or the same without `_mask`."""
    tested = {(image.parent.name, image.stem): image for image in match.rows if image.parent.parent.name == "test"}
    unpaired = []
    for mask in masks:
        image = tested.get((mask.parent.name, mask.stem.removesuffix("_mask")))
        if image is None or "mask" in match.rows[image]:
            unpaired.append(mask)
        else:
            match.rows[image]["mask"] = mask
    match.accounted.update(masks)
    match.leave_out("Masks without a test image of their own", unpaired)


def read(folder: Folder, target: str) -> LayoutMatch | None:
    options = folder.options
    reads_masks = options.target == ANOMALIES
    masks = [image for image in folder.unexcluded if "ground_truth" in folder.parts(image)[:-1]]
    trained = [image for image in folder.images if folder.parts(image)[-3:-2] == ("train",)]
    products = sorted({image.parents[2] for image in trained if is_good_name(image.parent.name, options.good_class)})
    if not products or not (masks or reads_masks):
        return None
    if len(products) > 1:
        raise LayoutError(
            f"{folder.root} holds {len(products)} products in MVTec's layout, and each is a dataset of its own",
            *(Remedy(f"To read {each.name}", {"include": [f"./{folder.relative(each)}"]}) for each in products[:2]),
        )

    match = LayoutMatch("the folders are those of MVTec AD")
    for image in folder.images:
        if image.parent.parent.name in _SPLIT_FOLDERS:
            match.rows[image] = {"label": image.parent.name}
    if not masks and len(match.rows) < len(folder.images):
        return None  # class folders of some other shape
    masks = [mask for mask in masks if mask.is_relative_to(products[0])]
    if reads_masks:
        _add_masks(match, masks)
    else:
        match.leave_out("The defects' masks", masks)
    return match


MVTEC = Layout("mvtec", (LABELS,), read, is_one_dataset=True)
