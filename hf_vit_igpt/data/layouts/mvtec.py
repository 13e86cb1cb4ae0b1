"""MVTec AD: `train/good/`, `test/DEFECT/` and the defects' masks in `ground_truth/DEFECT/`. Folders are labels."""

from ..folders.folder import Folder, LayoutError, Remedy
from ..options import LABELS
from .layout import Layout, LayoutMatch


def read(folder: Folder, target: str) -> LayoutMatch | None:
    masks = [image for image in folder.images if image.parent.parent.name == "ground_truth"]
    products = sorted({image.parents[2] for image in folder.images if image.parts[-3:-1] == ("train", "good")})
    if not masks or not products:
        return None
    if len(products) > 1:
        raise LayoutError(
            f"{folder.root} holds {len(products)} products in MVTec's layout, and each is a dataset of its own",
            *(Remedy(f"To read {each.name}", {"include": [f"./{folder.relative(each)}"]}) for each in products[:2]),
        )
    match = LayoutMatch("the folders are those of MVTec AD")
    match.leave_out("The defects' masks", masks)
    for image in folder.images:
        if image.parent.parent.name in ("train", "validation", "test"):
            match.rows[image] = {"label": image.parent.name}
    return match


MVTEC = Layout("mvtec", (LABELS,), read, is_one_dataset=True)
