"""The `embed` command: one vector for each image, written to a file."""

from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile
from typing import Any

from ..data.files import expand_images
from ..models.backbone import BackboneMixin
from ..models.errors import InputError
from ..outputs.files import output_file, replacing_file
from ..outputs.vectors import VECTOR_WRITERS
from ..tasks.loading import load_model, model_input_files
from .predictor import Predictor


def embed(
    model: str, paths: Sequence[str], output: str, *, layer: int = -1, device: str | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Write one layer's pooled features. Yields a record for each file that cannot be read, and then a summary."""
    files = list(dict.fromkeys(expand_images(paths)))
    path = output_file(output, [*files, *model_input_files(model)], VECTOR_WRITERS)
    loaded = load_model(model, device=device)
    processor = loaded.make_inference().processor  # as in `Predictor`, whose queries may be matched with these
    backbone = loaded.model.base_model
    if isinstance(backbone, BackboneMixin):  # truncate first, so that `optimize` covers any layer
        backbone.truncate(layer)
        layer = -1
    predictor = Predictor(backbone, processor=processor, **options)

    embedded_paths: list[str] = []
    num_dimensions = 0
    with replacing_file(path) as partial_file, TemporaryFile(dir=partial_file.parent) as values:
        for batch in predictor._embed_in_batches(files, layer):
            for image in batch.images:
                if image.error is None:
                    embedded_paths.append(str(image.path))
                else:
                    yield {"path": image.path, "error": str(image.error)}
            if batch.vectors is not None:
                values.write(batch.vectors.cpu().numpy().astype("<f4").tobytes())
                num_dimensions = batch.vectors.shape[1]
        if not embedded_paths:
            raise InputError("none of the files could be read")
        values.seek(0)
        VECTOR_WRITERS[partial_file.suffix](partial_file, embedded_paths, values, num_dimensions)
    yield {"output": str(path), "num_images": len(embedded_paths), "dimensions": num_dimensions}
