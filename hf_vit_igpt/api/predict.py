"""The `predict` and `embed` commands: a `Predictor` over files, with what it finds written down."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from ..data.decoding import decode_in_batches
from ..data.files import expand_images, visible_files
from ..models.backbone import BackboneMixin
from ..models.errors import InputError
from ..outputs.files import check_not_inputs, output_file, replacing_file
from ..outputs.folders import OutputFolder
from ..outputs.ownership import MANIFEST
from ..outputs.tables import TABLE_SUFFIXES, write_table
from ..outputs.vectors import VECTOR_WRITERS
from ..tasks.results import Failure
from .loading import files_of, load_model
from .predictor import Predictor

_RESULT_NAME = re.compile(r"(\.mask|\.overlay|\.boxes|_matches|_sr\d|_denoise\d+)\.png$")


def _output_stems(files: Sequence[Path]) -> dict[Path, str]:
    """Mirrors the inputs' folders, so that images of one name do not overwrite each other's results."""
    absolute = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100, as resolving would follow links
    root = os.path.commonpath([path.parent for path in absolute.values()])
    named = {file: path.relative_to(root) for file, path in absolute.items()}
    stems = {file: path.with_suffix("").as_posix() for file, path in named.items()}
    return stems if len(set(stems.values())) == len(stems) else {file: path.as_posix() for file, path in named.items()}


def _unrecorded_predictions(folder: Path, suffixes: list[str]) -> list[str]:
    """A release without manifests left no trace but this: a folder of nothing but results, each with all its files."""
    if not folder.is_dir() or (folder / MANIFEST).exists():
        return []
    names = {file.relative_to(folder).as_posix() for file in visible_files(folder)}
    if not all(map(_RESULT_NAME.search, {name for name in names if not name.endswith(tuple(suffixes))})):
        return []
    stems = {name.removesuffix(suffixes[0]) for name in names if name.endswith(suffixes[0])}
    whole = [stem for stem in stems if all(stem + suffix in names for suffix in suffixes)]
    return [name for stem in whole for suffix in suffixes if _is_png(folder / (name := stem + suffix))]


def _is_png(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(4) == b"\x89PNG"


def predict(
    model: str, paths: Sequence[str], *, output_dir: str = "predictions", output: str | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """A record for each file, and for each image below each folder. Results that are images go to `output_dir`."""
    files = list(dict.fromkeys(expand_images(paths)))
    table = output and output_file(output, [*files, *files_of(model)], TABLE_SUFFIXES)
    predictor = Predictor(model, **options)
    suffixes, stems = predictor._inference.suffixes(**predictor._options), {}
    if suffixes:
        folder, stems = OutputFolder(output_dir), _output_stems(files)
        names = [stem + suffix for stem in stems.values() for suffix in suffixes.values()]
        gallery = expand_images(options["gallery"]) if "gallery" in options else []
        check_not_inputs((folder.path / name for name in names), chain(files, gallery))
        folder.replaceable.update(earlier := _unrecorded_predictions(folder.path, [*suffixes.values()]))
        folder.check(names)
        if earlier:
            folder.record(*earlier)

    def records() -> Iterator[dict[str, Any]]:
        for file, result in zip(files, predictor.stream(files), strict=True):
            written = {} if isinstance(result, Failure) else {key: stems[file] + end for key, end in suffixes.items()}
            if written:
                folder.add({name: result._render(key) for key, name in written.items()})
            yield result.to_dict() | {key: str(folder.path / name) for key, name in written.items()}

    return write_table(records(), table) if table else records()


def embed(
    model: str, paths: Sequence[str], output: str, *, layer: int = -1, device: str | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Write one layer's pooled features. Yields a record for each bad file, then a summary."""
    files = list(dict.fromkeys(expand_images(paths)))
    path = output_file(output, [*files, *files_of(model)], VECTOR_WRITERS)
    network, processor, _ = load_model(model, device=device)
    if isinstance(backbone := network.base_model, BackboneMixin):  # cut first, so that `optimize` covers any layer
        backbone.truncate(layer)
        layer = -1
    predictor, names = Predictor(backbone, processor=processor, **options), []
    with replacing_file(path) as partial, TemporaryFile(dir=partial.parent) as values:
        for batch in decode_in_batches(processor, files, predictor._batch_size):
            yield from ({"path": image.path, "error": str(image.error)} for image in batch if image.error)
            if good := [image for image in batch if not image.error]:
                vectors = predictor._features(good, layer)
                values.write(vectors.astype("<f4").tobytes())
                names += [str(image.path) for image in good]
        if not names:
            raise InputError("none of the files could be read")
        values.seek(0)
        VECTOR_WRITERS[partial.suffix](partial, names, values, vectors.shape[1])
    yield {"output": str(path), "num_images": len(names), "dimensions": vectors.shape[1]}
