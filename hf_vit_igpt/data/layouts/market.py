"""Market-1501: folders of training images, queries and a gallery, with the identity and the camera in each name."""

from ..folders.folder import Folder, LayoutError
from ..identities import IDENTITY_AND_CAMERA
from ..options import LABELS
from .layout import Layout, LayoutMatch

_JUNK = -1
_FOLDERS_OF_SUBSET = {
    "train": ("bounding_box_train", "image_train", "train"),
    "query": ("query", "image_query"),
    "gallery": ("bounding_box_test", "image_test", "gallery"),
}


def read(folder: Folder, target: str) -> LayoutMatch | None:
    names = {image: {name.lower() for name in folder.parts(image)[:-1]} for image in folder.images}
    images = {
        subset: [image for image in names if not names[image].isdisjoint(folders)]
        for subset, folders in _FOLDERS_OF_SUBSET.items()
    }
    if not (images["query"] and images["gallery"]):
        if not any("bounding_box_train" in names[image] for image in images["train"]):
            return None
        if images["query"] or images["gallery"]:
            raise LayoutError(
                f"a query folder and a gallery folder go together, but {folder.root} has only one of them"
            )
    match = LayoutMatch("the folders are those of Market-1501", accounted=set(folder.others))
    match.accounted.update(image for image in names if "gt_bbox" in names[image])  # for the multi-query protocol
    for subset, files in images.items():
        for file in files:
            found = IDENTITY_AND_CAMERA.match(file.name)
            if found is None:
                match.reject(file, f"{file} is not named by identity and camera, as 0001_c3s1_000451_03.jpg is")
            elif int(found[1]) == _JUNK:
                match.accounted.add(file)
            else:
                match.rows[file] = {"label": found[1], "camera": int(found[2])}
                match.subsets[file] = subset
    return match


MARKET = Layout("market", (LABELS,), read, is_one_dataset=True)
