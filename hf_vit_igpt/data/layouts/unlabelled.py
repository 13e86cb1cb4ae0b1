"""Images alone."""

from ..evidence.folder import Folder
from ..evidence.twins import twins_in
from .layout import IMAGES, Fit, Layout, Reading, by_split


def fit(folder: Folder) -> Fit:
    return Fit("no labels are read", (IMAGES,))


def read(folder: Folder, target: str) -> Reading:
    return Reading(by_split(folder, {file: {} for file in twins_in(folder).photos}))


UNLABELLED = Layout("unlabelled", fit, read)
