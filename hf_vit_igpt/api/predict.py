"""The `predict` command: a `Predictor` over files, with its results written down."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.files import expand_images
from ..models.errors import InputError, UnusedOptionError
from ..outputs.datasets import create_dataset_folder
from ..outputs.files import check_not_inputs, output_file
from ..outputs.folders import OutputFolder
from ..outputs.tables import TABLE_SUFFIXES, write_table
from ..prelabels import WRITERS
from ..prelabels.names import relative_paths
from ..tasks import get_task
from ..tasks.base.results import Failure
from ..tasks.loading import model_input_files
from .predictor import Predictor

_DEFAULT_FOLDER = "predictions"


def predict(
    model: str,
    paths: Sequence[str],
    *,
    output_dir: str | None = None,
    output: str | None = None,
    format: str | None = None,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """A record for each file, and for each image below each folder.

    Results that are images go to `output_dir`. With a `format`, pre-labels go there instead.
    """
    files = list(dict.fromkeys(expand_images(paths)))
    inputs = [*files, *model_input_files(model)]
    if options.get("gallery"):  # it may be a table of embeddings
        inputs.append(Path(options["gallery"]).expanduser())
    table = output_file(output, inputs, TABLE_SUFFIXES) if output else None
    predictor = Predictor(model, **options)
    folder_name = output_dir or _DEFAULT_FOLDER
    if format is not None:
        _check_format(predictor, format)
        records = _predict_prelabels(predictor, files, format, OutputFolder(folder_name))
    elif predictor.output_suffixes():
        records = _predict_and_draw(predictor, files, OutputFolder(folder_name))
    elif output_dir is not None:
        raise UnusedOptionError("output_dir", f"would stay empty, as these results are no images; {_advise(predictor)}")
    else:
        records = (result.to_dict() for result in predictor.stream(files))
    return records if table is None else write_table(records, table)


def _advise(predictor: Predictor) -> str:
    """The flags with which this model does write files."""
    drawing = [option.name for option in predictor.describe().predict_options if option.is_for_files]
    advice = ["--output FILE writes a table", *(f"--{name} writes images" for name in drawing)]
    if predictor.task is not None and get_task(predictor.task).prelabel_formats:
        advice.append("--format writes pre-labels")
    return ", and ".join(advice)


def _check_format(predictor: Predictor, format_name: str) -> None:
    if predictor.task is None or predictor.describe().searches_gallery:
        raise InputError(f"the format {format_name} has no form for the similar images of a gallery")
    task = get_task(predictor.task)
    if format_name not in task.prelabel_formats:
        formats = ", ".join(task.prelabel_formats) or "none"
        raise InputError(f"the format {format_name} has no form for the {task.name} task, whose formats are: {formats}")
    for option in task.predict_options:
        if option.is_for_files and predictor.options.get(option.name):
            raise InputError(f"{option.name} does not go with format, since its files would become part of the dataset")


def _predict_prelabels(
    predictor: Predictor, files: list[Path], format_name: str, folder: OutputFolder
) -> Iterator[dict[str, Any]]:
    with create_dataset_folder(folder) as root:
        writer = WRITERS[format_name](root, files, predictor.describe().class_names)
        for file, result in zip(files, predictor.stream(files), strict=True):
            record = result.to_dict()
            if not isinstance(result, Failure):
                record["copies"] = [str(folder.path / name) for name in writer.add(file, result.to_prelabel())]
            yield record
        writer.finish()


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
    paths = dict(zip(files, relative_paths(files), strict=True))
    stems = {file: path.with_suffix("").as_posix() for file, path in paths.items()}
    if len(set(stems.values())) == len(stems):
        return stems
    return {file: path.as_posix() for file, path in paths.items()}  # a.jpg and a.png keep their extensions
