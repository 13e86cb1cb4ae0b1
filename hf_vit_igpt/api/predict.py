"""The `predict` command: a `Predictor` over files, with its results written down."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.files import expand_images
from ..outputs.files import check_not_inputs, output_file
from ..outputs.folders import OutputFolder
from ..outputs.tables import TABLE_SUFFIXES, write_table
from ..tasks.base.results import Failure
from ..tasks.loading import model_input_files
from .predictor import Predictor


def predict(
    model: str, paths: Sequence[str], *, output_dir: str = "predictions", output: str | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """A record for each file, and for each image below each folder. Results that are images go to `output_dir`."""
    files = list(dict.fromkeys(expand_images(paths)))
    table = output_file(output, [*files, *model_input_files(model)], TABLE_SUFFIXES) if output else None
    predictor = Predictor(model, **options)
    if predictor.output_suffixes():
        records = _predict_and_draw(predictor, files, OutputFolder(output_dir))
    else:
        records = (result.to_dict() for result in predictor.stream(files))
    return records if table is None else write_table(records, table)


def _predict_and_draw(predictor: Predictor, files: list[Path], folder: OutputFolder) -> Iterator[dict[str, Any]]:
    suffixes = predictor.output_suffixes()
    stems = _output_stems(files)
    all_names = [stem + suffix for stem in stems.values() for suffix in suffixes.values()]
    inputs = list(files)
    for option in predictor.describe().predict_options:
        if option.takes_images and option.name in predictor.options:
            inputs += expand_images(predictor.options[option.name])

    with folder.locked():
        check_not_inputs([folder.path / name for name in all_names], inputs)
        folder.check(all_names)
        for file, result in zip(files, predictor.stream(files), strict=True):
            record = result.to_dict()
            if not isinstance(result, Failure):
                names = {key: stems[file] + suffix for key, suffix in suffixes.items()}
                folder.add({name: result.render(key) for key, name in names.items()})
                record |= {key: str(folder.path / name) for key, name in names.items()}
            yield record


def _output_stems(files: Sequence[Path]) -> dict[Path, str]:
    """Mirror the inputs' folders, so that images of one name do not overwrite each other's results."""
    absolute_paths = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100, as resolving follows links
    root = os.path.commonpath([path.parent for path in absolute_paths.values()])
    relative_paths = {file: path.relative_to(root) for file, path in absolute_paths.items()}
    stems = {file: path.with_suffix("").as_posix() for file, path in relative_paths.items()}
    if len(set(stems.values())) == len(stems):
        return stems
    return {file: path.as_posix() for file, path in relative_paths.items()}  # a.jpg and a.png keep their extensions
