"""Refusing an option of `load_images` that did nothing, given how the data was read."""

from collections.abc import Iterator

from ..models.errors import UnusedOptionError
from .folders.folder import Folder
from .folders.names import column_key
from .folders.tables import find_tables
from .layouts import LAYOUTS
from .options import BOXES, ReadOptions
from .sources.found import LoadedData

_LAYOUT_OPTIONS = sorted({name for layout in LAYOUTS for name in layout.options})
_FOLDER_OPTIONS = (
    *("layout", "include", "exclude", "image_pattern", "mask_pattern"),
    *("label_pattern", "label_separator", "uncertain_as"),
)


def find_unused_options(found: LoadedData, options: ReadOptions) -> Iterator[UnusedOptionError]:
    """An error for each option that the reading did not use."""
    reasons = dict.fromkeys(_FOLDER_OPTIONS, f"is for a folder of images, but {found.why}")
    if found.folder is not None:
        reasons = _find_unused_in_folder(found, options)
    if found.layout != "hub":
        reasons["data_config"] = f"is for a dataset on the Hub, but {found.why}"
    if options.target not in (None, BOXES):
        reasons["box_format"] = "would do nothing: this task reads no boxes"
    for name, reason in reasons.items():
        if getattr(options, name):
            yield UnusedOptionError(name, reason, cause="data")


def _find_unused_in_folder(found: LoadedData, options: ReadOptions) -> dict[str, str]:
    assert found.folder is not None
    (layout,) = (layout for layout in LAYOUTS if layout.name == found.layout)
    unread = [name for name in _LAYOUT_OPTIONS if name not in layout.options]
    reasons = dict.fromkeys(unread, f"would do nothing: the data is read as {layout.name}, since {found.why}")
    # Any layout may have a table beside it, such as a list of splits.
    for name in ("image_column", "mask_column"):
        column = getattr(options, name)
        if column and name not in reasons and not _has_column(found.folder, column):
            reasons[name] = f"would do nothing: no table in {found.folder.root} has a column {column!r}"
    return reasons


def _has_column(folder: Folder, name: str) -> bool:
    headings = [heading for table in find_tables(folder).tables for heading in (table.image_heading, *table.headings)]
    return column_key(name) in map(column_key, headings)
