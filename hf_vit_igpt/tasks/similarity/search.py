"""`SimilaritySearch`: the postprocessor that takes the place of a task's own when there is a gallery."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...data.decoding import Decoded
from ...data.files import expand_images
from ...models.errors import InputError
from ..base.features import embed_in_batches
from ..base.inference import Model, TaskInference
from ..base.options import Option
from .gallery import Gallery, check_dimensions, embed_gallery, is_embeddings_file, read_gallery
from .matches import Matches

GALLERY = Option(
    name="gallery",
    type=str,
    help="find the most similar images in this folder, or in this file from embed",
    takes_images=True,
    is_required=True,
    label="Gallery to search",
)
SEARCH_OPTIONS = (
    GALLERY,
    Option(name="top_k", type=int, help="how many of the gallery's images to give", default=10, minimum=1),
)


def check_search_options(given: Mapping[str, Any]) -> None:
    declared = {option.name: option for option in SEARCH_OPTIONS}
    for name, value in given.items():
        if name not in declared:
            raise InputError(f"{name} does not apply to the search of a gallery")
        declared[name].check(value)


def _change_stamp(source: Any) -> object:
    """A value that changes when the source does. Hashing the content instead would read the gallery at each query."""
    if not isinstance(source, Path):
        return object()  # an image in memory may be changed in place, so it equals no other
    status = source.stat()
    return source, source.absolute(), status.st_mtime_ns, status.st_size


class SimilaritySearch(TaskInference):
    """Ranks a gallery by the cosine between embeddings. The last gallery is kept until its files change."""

    def __init__(self, task_inference: TaskInference, batch_size: int) -> None:
        super().__init__(task_inference.config, task_inference.processor)
        self._task_inference = task_inference
        self._batch_size = batch_size
        self._last_gallery: Gallery | None = None
        self._last_stamps: list[object] = []

    def _embedding_function(self, model: Model, is_saved: bool) -> Callable[[Sequence[Decoded]], Tensor]:
        """Queries must be embedded in the same way as their gallery was."""
        inference = self._task_inference
        return partial(inference.embed if is_saved else inference.embed_for_search, model)

    def _open_gallery(self, model: Model, sources: list[Any]) -> Gallery:
        is_saved = any(map(is_embeddings_file, sources))
        if is_saved and len(sources) > 1:
            raise InputError("a gallery is images or one file of embeddings, and not several such files or a mix")
        embed = self._embedding_function(model, is_saved)
        embedder = partial(embed_in_batches, model, self.processor, embed=embed, batch_size=self._batch_size)
        if is_saved:
            return read_gallery(sources[0], embedder, model.device)
        return embed_gallery(sources, embedder)

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        if options["gallery"] is None:
            raise InputError("this model ranks images for each query: name their folder with gallery")
        sources = expand_images(options["gallery"])
        stamps = [_change_stamp(source) for source in sources]
        if self._last_gallery is None or stamps != self._last_stamps:
            self._last_gallery = self._open_gallery(model, sources)
            self._last_stamps = stamps
        return options | {"gallery": self._last_gallery}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Matches]:
        gallery: Gallery = options["gallery"]
        queries = self._embedding_function(model, is_saved=gallery.saved_file is not None)(images)
        check_dimensions(gallery, queries)
        similarities = F.normalize(queries) @ gallery.vectors.T  # (queries, gallery)
        nearest = similarities.clamp_(-1, 1).topk(min(options["top_k"], len(gallery.vectors)))
        results = []
        for query_similarities, rows in zip(nearest.values.tolist(), nearest.indices.tolist(), strict=True):
            indices = [gallery.indices[row] for row in rows]
            matches = []
            for index, similarity in zip(indices, query_similarities, strict=True):
                image = gallery.images[index]
                name = {"path": str(image)} if isinstance(image, Path) else {"index": index}
                matches.append({**name, "similarity": similarity})
            results.append(Matches(matches, [gallery.locate(index) for index in indices]))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"drawing": "_matches.png"}
