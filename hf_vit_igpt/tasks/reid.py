"""The `reid` task: finding the same person, vehicle or object again, among identities that training never saw."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset, DatasetDict, IterableDataset
from torch import Tensor
from torch.utils.data import Sampler

from ..data.classes import checked_classes, model_ids
from ..data.decoding import Decoded, decode_in_batches
from ..data.files import expand_images
from ..data.identities import IdentityRows, camera_in, place_name, places_in
from ..data.identity_sampler import IdentitySampler
from ..data.label_maps import LabelMap
from ..data.labels import is_multi_label
from ..data.rows import ImageRows
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.retrieval import BOTH, GALLERY, QUERY, RetrievalScores
from ..models.base_config import VisionConfig
from ..models.errors import InputError
from ..models.transreid import UNKNOWN, TransReIDForReidentification
from .results import Matches
from .task import (
    CROPS_AND_COLORS,
    FINE_TUNING,
    FLIPS,
    HIGHER,
    REFERENCES,
    Batch,
    Duration,
    Model,
    Task,
    TaskData,
    TaskInference,
)

logger = logging.getLogger(__name__)

_GALLERY_BATCH_SIZE = 32
_SMALL_WIDTH = 128


def _ids(names: Sequence[str | None], known: list[str]) -> Tensor:
    return torch.tensor([known.index(name) if name in known else UNKNOWN for name in names])


class ReidData(TaskData):
    data_options = {"target": "labels", "hold_out_classes": True}

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        train = data["train"]
        names, used = cls._checked_identities(train)
        identities = [names[index] for index in used]
        return {
            "id2label": dict(enumerate(identities)),
            "cameras": places_in(train, "camera"),
            "views": places_in(train, "view"),
        }

    @staticmethod
    def _checked_identities(dataset: Dataset) -> tuple[list[str], list[int]]:
        if isinstance(dataset, IterableDataset):
            raise InputError("batches are sampled by identity, which a stream cannot do; leave streaming off")
        identities = checked_classes(dataset)
        if is_multi_label(dataset):
            raise InputError("each image needs one identity, not a list")
        return identities

    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        defaults = {
            "per_device_train_batch_size": self.config.images_per_identity * min(8, self.config.num_labels),
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "horizontal_flip": 0.5,
            "random_shift": min(self.processor.output_size or (0,)) // 12,
            "random_erasing": 0.5,
        }
        if pretrained and self.config.hidden_size > _SMALL_WIDTH:
            defaults.update(learning_rate=1e-4, layer_decay=0.85, head_learning_rate=2e-3, auto_bf16=True)
        return Duration(10, 100) if pretrained else Duration(60, 1000), defaults

    def batches_per_epoch(self, num_images: int, batch_size: int) -> int:
        return num_images // batch_size

    def can_score(self, dataset: Dataset) -> bool:
        """Some identity must have been seen twice, by different cameras if any."""
        if "label" not in dataset.features or isinstance(dataset, IterableDataset) or is_multi_label(dataset):
            return "label" in dataset.features
        labels = dataset["label"][:]
        cameras = dataset["camera"][:] if "camera" in dataset.features else [None] * len(labels)
        sightings = {
            (label, place_name(camera) or row) for row, (label, camera) in enumerate(zip(labels, cameras, strict=True))
        }
        return len(sightings) > len(set(labels))

    def rows(self, dataset: Dataset) -> ImageRows:
        self._checked_identities(dataset)
        return IdentityRows(dataset)

    def sampler(self, rows: ImageRows, seed: int, batch_size: int, num_processes: int) -> Sampler:
        """Only now is it known that these rows are trained on, and so that the model must have their identities."""
        names, used = checked_classes(rows.source)
        model_order = model_ids([names[index] for index in used], self.config, list(range(len(used))))
        rows.class_ids = {index: model_order[position] for position, index in enumerate(used)}
        return IdentitySampler(rows, seed, batch_size, self.config.images_per_identity, num_processes)

    def collate(self, examples: Sequence[Any]) -> dict[str, Any]:
        batch = self.collate_inputs(examples)
        batch["camera_ids"] = _ids([example.camera for example in examples], self.config.cameras)
        batch["view_ids"] = _ids([example.view for example in examples], self.config.views)
        if examples[0].training:
            return batch | {"labels": torch.tensor([example.label for example in examples])}
        roles = {None: BOTH, True: QUERY, False: GALLERY}
        facts = [(example.label, example.camera_number, roles[example.is_query]) for example in examples]
        return batch | {REFERENCES: torch.tensor(facts)}


class Gallery(NamedTuple):
    images: list[Any]
    versions: list[Any]  # of each image, to tell whether another gallery is the same
    readable: list[int]
    vectors: Tensor


def _version(image: Any) -> Any:
    """An image in memory may be changed in place, so it equals no other."""
    if not isinstance(image, Path):
        return object()
    return image, image.absolute(), (status := image.stat()).st_mtime_ns, status.st_size


class ReidInference(TaskInference):
    _last_gallery: Gallery | None = None

    def metric(self) -> LocalMetric:
        return RetrievalScores()

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits.float(), batch[REFERENCES]

    def _vectors(self, model: Model, images: Sequence[Decoded]) -> Tensor:
        cameras = [place_name(camera_in(Path(image.path or "").name)) for image in images]
        camera_ids = _ids(cameras, self.config.cameras).to(model.device)
        return model(**self.inputs(model, images), camera_ids=camera_ids).embeddings.float()

    def _gallery(self, model: Model, images: list[Any]) -> Gallery:
        versions = list(map(_version, images))
        if self._last_gallery is None or self._last_gallery.versions != versions:
            errors, vectors = [], []
            for batch in decode_in_batches(self.processor, images, self.batch_size(_GALLERY_BATCH_SIZE)):
                errors += [image.error for image in batch]
                if good := [image for image in batch if image.error is None]:
                    vectors.append(self._vectors(model, good))
            for error in filter(None, errors):
                logger.warning(f"Left out of the gallery: {error}")
            if not vectors:
                raise InputError("the gallery has no image that can be read")
            readable = [index for index, error in enumerate(errors) if error is None]
            self._last_gallery = Gallery(images, versions, readable, torch.cat(vectors))
        return self._last_gallery

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        if options.get("gallery") is None:
            raise InputError("a reid model ranks images for each query: name their folder with gallery")
        return {"top_k": options.get("top_k", 10), "gallery": self._gallery(model, expand_images(options["gallery"]))}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Matches]:
        gallery, results = options["gallery"], []
        nearest = (self._vectors(model, images) @ gallery.vectors.T).topk(min(options["top_k"], len(gallery.vectors)))
        for similarities, rows in zip(nearest.values.tolist(), nearest.indices.tolist(), strict=True):
            found = {gallery.readable[row]: gallery.images[gallery.readable[row]] for row in rows}
            names = [{"path": str(each)} if isinstance(each, Path) else {"index": i} for i, each in found.items()]
            matches = [{**name, "similarity": each} for name, each in zip(names, similarities, strict=True)]
            results.append(Matches(matches, list(found.values())))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"drawing": "_matches.png"}


REID = Task(
    name="reid",
    model_classes=(TransReIDForReidentification,),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(("map", "rank1", "rank5", "rank10"), HIGHER),
    data=ReidData,
    inference=ReidInference,
    usage=auto_class_usage(
        "image-feature-extraction",
        "AutoModel",
        'vectors = model(**processor(["photo.jpg", "photo.jpg"], return_tensors="pt")).pooler_output\n'
        "print(vectors[0] @ vectors[1])  # up to 1, for two images of one identity",
    ),
    training_options=(
        *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "randaugment_magnitude", "random_erasing"),
        "label_smoothing_factor",
    ),
    predict_options=("gallery", "top_k"),
)
