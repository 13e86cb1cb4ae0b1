"""Writing one file."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image
from safetensors import SafetensorError

from ..models.errors import ExistsError, FileError, InputError, as_input_error
from ..models.images import over_white

Content = Image.Image | bytes | str | dict | list


def _nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


@contextmanager
def explain_write_errors(target: Path, advice: str = "") -> Iterator[None]:
    """Turn a failed write into a clear error. On a full disk, safetensors and `torch.save` raise no OSError."""
    try:
        yield
    except (SafetensorError, RuntimeError, OSError) as error:
        is_other_runtime_error = isinstance(error, RuntimeError) and "inline_container" not in str(error)
        if isinstance(error, InputError) or is_other_runtime_error:
            raise
        free = shutil.disk_usage(_nearest_existing(target)).free // 10**6
        raise FileError(f"could not write {target}, whose disk has {free:,} MB free ({error}){advice}") from error


def check_writable(folder: Path) -> None:
    with as_input_error(f"cannot write to {folder}", OSError):
        folder.exists()  # raises for a name that is too long
    existing = _nearest_existing(folder)
    if not existing.is_dir():
        raise ExistsError(f"{existing} is a file, where a folder is needed")
    if not os.access(existing, os.W_OK):
        raise FileError(f"cannot write to {existing}: permission denied, or the disk is read-only")


def _inodes(files: Iterable[object]) -> Iterator[tuple[tuple[int, int], object]]:
    for file in files:
        if isinstance(file, str | os.PathLike):
            with suppress(OSError):
                status = Path(file).stat()
                yield (status.st_dev, status.st_ino), file


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    """Refuse an output that is one of the inputs, under any name or link."""
    existing = dict(_inodes(outputs))
    if not existing:
        return
    for identity, file in _inodes(inputs):
        if identity in existing:
            raise ExistsError(f"writing {existing[identity]} would replace the input {file}; choose another output")


def output_file(output: str | os.PathLike, inputs: Iterable[object] = (), suffixes: Iterable[str] = ()) -> Path:
    """Check a file that the user named, before the work that fills it. Without `suffixes` it is an image."""
    path = Path(output).expanduser()
    check_writable(path.parent)
    check_not_inputs([path], inputs)
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{output} must end in {', '.join(suffixes)}")
    if not suffixes and Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise InputError(f"{output} must end in an image's extension, such as .png")
    with as_input_error(f"cannot write {output}", OSError):
        if path.is_dir():
            raise ExistsError(f"{output} is a folder, where a file is needed")
    return path


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A hidden file to fill. It takes the place of `path` once it is whole."""
    with explain_write_errors(path):
        target = path.resolve()  # a link stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".hf-vit-igpt-{uuid.uuid4().hex[:8]}{path.suffix.lower()}")
        try:
            yield partial
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def fill(file: Path, content: Content) -> None:
    if isinstance(content, Image.Image):
        is_jpeg = Image.registered_extensions().get(file.suffix.lower()) == "JPEG"
        (over_white(content) if is_jpeg and content.mode == "RGBA" else content).save(file)
    elif isinstance(content, bytes):
        file.write_bytes(content)
    elif isinstance(content, str):
        file.write_text(content, encoding="utf-8", errors="backslashreplace")
    else:
        fill(file, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write(path: Path, content: Content) -> None:
    """Write an image, bytes, text or JSON. A failure leaves any earlier file whole."""
    with replacing_file(path) as partial:
        fill(partial, content)
