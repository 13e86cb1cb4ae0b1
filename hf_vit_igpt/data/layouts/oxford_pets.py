"""Oxford-IIIT Pet: `annotations/list.txt`, and the breed in each image's name, as in `great_pyrenees_12.jpg`.

Its trimaps, its boxes and its lists of splits follow the general conventions.
"""

from ..files import read_start
from ..folders.folder import Folder
from ..folders.paired_files import find_masks
from ..options import LABELS
from .layout import Layout, LayoutMatch


def read(folder: Folder, target: str) -> LayoutMatch | None:
    lists = [file for file in folder.others if file.name == "list.txt" and "CLASS-ID SPECIES" in read_start(file, 100)]
    if not lists:
        return None
    match = LayoutMatch(f"{folder.relative(lists[0])} is that of Oxford-IIIT Pet")
    match.accounted = {*lists, *folder.with_suffix(".xml", ".mat"), *find_masks(folder).files}
    photos = [image for image in folder.images if image.parent.name == "images"]
    match.rows = {image: {"label": image.stem.rpartition("_")[0]} for image in photos}
    return match


OXFORD_PETS = Layout("oxford-pets", (LABELS,), read, is_one_dataset=True)
