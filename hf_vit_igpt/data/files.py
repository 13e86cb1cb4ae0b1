"""Which files in a folder are a user's images."""

import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ..models.errors import InputError, NotFoundError, as_input_error
from ..models.images import as_list
from ..outputs.datasets import PRELABELS_MARK
from ..outputs.ownership import CARD_NAME, DESCRIPTION, MARKS, own_files

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tga .tif .tiff .webp".split()  # noqa: SIM905
)
UNREADABLE_SUFFIXES = frozenset(".arw .cr2 .cr3 .dcm .dng .jxl .nef .svg".split())  # noqa: SIM905
_IMAGE_SUFFIXES = IMAGE_SUFFIXES | UNREADABLE_SUFFIXES
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")


def normalize_unicode(text: str) -> str:
    """macOS stores é as e and an accent, and other systems as one character."""
    return unicodedata.normalize("NFC", text)


def read_text(file: Path) -> str:
    try:
        with as_input_error(f"cannot read {file}", OSError):
            return normalize_unicode(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from error


def read_start(file: Path, size: int = 1 << 20) -> str:
    """The start of a file, enough to tell what it is about, whatever its encoding."""
    try:
        with file.open("rb") as stream:
            return stream.read(size).replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff")
    except OSError:
        return ""


def read_json(file: Path, text: str | None = None, line: int | None = None) -> Any:
    """The whole file, or the `text` of one of its lines. A key that occurs twice is refused."""

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            place = f"{file}, line {line}" if line else file
            raise InputError(f"{place}: the key {key!r} occurs twice")
        return record

    try:
        return json.loads(read_text(file) if text is None else text, object_pairs_hook=to_dict)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {line or error.lineno}: not valid JSON ({error.msg})") from error


def read_yaml(file: Path) -> Any:
    with as_input_error(f"{file} is not valid YAML", yaml.YAMLError):
        return yaml.load(read_text(file), yaml.BaseLoader)  # builds only text, so "no" stays a name


def read_xml(file: Path) -> ElementTree.Element:
    with as_input_error(f"{file} is not valid XML", ElementTree.ParseError, OSError):
        return ElementTree.parse(file).getroot()


def is_visible(entry: Path) -> bool:
    """Not hidden, and not system litter."""
    return not entry.name.startswith(".") and entry.name.lower() not in _LITTER


def _walk(folder: Path, ancestors: frozenset[Path], ours: set[Path]) -> list[Path]:
    """Adds what this package wrote to `ours`."""
    real = folder.resolve()
    if real in ancestors:  # a symbolic link that leads back up
        return []
    with as_input_error(f"cannot read {folder}", OSError):
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    names = {entry.name for entry in entries}
    own = {folder / name for name in own_files(folder)} if names & MARKS else set()
    if ancestors and names >= {"config.json", "preprocessor_config.json"} and not own:
        return []  # another library's model, with the images of its card
    if ancestors and names & {"recipe.yaml", "preprocessor_config.json"}:  # a run's folder, perhaps from elsewhere
        own |= {folder / name for name in names if DESCRIPTION.fullmatch(name) and name != CARD_NAME}
        if strays := [name for name in sorted(names) if is_image(folder / name) and folder / name not in own]:
            logger.warning(
                f"{folder} holds a run, and also {len(strays)} images that count as data, such as {strays[0]}"
            )
    ours |= own
    files = []
    for entry in entries:
        path = folder / entry.name
        if not is_visible(path):
            continue
        if not entry.is_dir():
            files.append(path)
        elif path not in own:
            files += _walk(path, ancestors | {real}, ours)
    if ancestors and PRELABELS_MARK in names:
        ours.update(files)
    return files


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder` in a fixed order, through symbolic links, without hidden files and system litter.

    What this package wrote is no data, unless there is no other image: then it is what the user means.
    """
    ours: set[Path] = set()
    files = _walk(folder, frozenset(), ours)
    theirs = [file for file in files if file not in ours] if ours else files
    if not any(is_image(file) or file.suffix.lower() in (".parquet", ".tar") for file in theirs):
        return files
    if written := [file for file in files if file in ours and is_image(file)]:
        logger.warning(
            f"Images that hf-vit-igpt wrote are no data, and were left out: {len(written)}, such as {written[0]}"
        )
    return theirs


def is_image(file: Path) -> bool:
    """True also for formats that cannot be read, so that they are reported and not passed over."""
    return file.suffix.lower() in _IMAGE_SUFFIXES


def expand_path(path: str | os.PathLike) -> list[Path]:
    """A file as given, or the images below a folder."""
    if path == "":
        raise InputError("the path of an image is empty")
    path = Path(path).expanduser()
    if not os.path.exists(path):
        raise NotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = visible_files(path)
    if not any(map(is_image, found)):
        raise NotFoundError(f"{path} holds no images")
    if others := [file for file in found if not is_image(file)]:
        logger.warning(f"Files without an image's extension were left out: {len(others)}, such as {others[0]}")
    return list(filter(is_image, found))


def expand_images(images: Any) -> list[Any]:
    """One image or any collection of them as a list, with each folder replaced by its images."""
    listed = as_list(images)
    return [each for item in listed for each in (expand_path(item) if isinstance(item, str | os.PathLike) else [item])]


def is_lazy(images: Any) -> bool:
    """Whether `images` is a generator or the like, which has no length and may have no end."""
    return isinstance(images, Iterable) and not isinstance(images, Sized)


def expand_lazily(images: Any) -> Iterable[Any]:
    """As `expand_images`, but a generator is left unread. A missing file in it shows when that file is decoded."""
    return _expand_folders(images) if is_lazy(images) else expand_images(images)


def _expand_folders(images: Iterable[Any]) -> Iterator[Any]:
    for image in images:
        if not isinstance(image, str | os.PathLike):
            yield image
            continue
        path = os.path.expanduser(image)
        yield from expand_path(path) if os.path.isdir(path) else [path]
