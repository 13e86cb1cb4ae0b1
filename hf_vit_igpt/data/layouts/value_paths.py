"""The number to predict is a part of each path: what the user's pattern finds, or the name of the image's folder."""

from ...models.errors import InputError
from ..folders.folder import Folder
from ..numbers import holds_numbers
from ..options import VALUES
from ..values import VALUES_COLUMN, read_values
from .class_folders import find_class_folders
from .file_names import find_named_classes
from .layout import Layout, LayoutMatch
from .value_table import select_value_tables


def read(folder: Folder, target: str) -> LayoutMatch | None:
    options = folder.options
    if options.target != VALUES:  # numbered folders are classes, unless the task is regression
        return None
    if options.has_label_pattern:
        texts = find_named_classes(folder)
    elif select_value_tables(folder) and not options.layout:
        return None
    else:
        texts = find_class_folders(folder)
    if not holds_numbers(list(texts.values())):
        if options.has_label_pattern and texts:
            image, text = next(iter(texts.items()))
            raise InputError(f"the pattern finds {text!r} in {image}, which is no number")
        return None

    images = list(texts)
    values = read_values({"value": list(texts.values())}, lambda row: str(images[row]), options.decimal_mark)
    match = LayoutMatch(
        f"the paths hold a number for each image, as {texts[images[0]]} in {folder.relative(images[0])}"
    )
    match.rows = {images[row]: {VALUES_COLUMN: numbers} for row, numbers in values.rows.items()}
    for row, fault in values.faults.items():
        match.reject(images[row], fault)
    return match


VALUE_PATHS = Layout("value-paths", (VALUES,), read, options=("label_pattern",), states_labels=False)
