"""The `reid` task: finding the same person, vehicle or object again, among identities that training never saw."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict, IterableDataset
from torch import Tensor
from torch.utils.data import Sampler
from transformers import AutoModelForImageClassification

from ..data.files import expand_paths
from ..data.identities import IdentityRows, camera_in, place_name, places_in
from ..data.labels import is_multi_label
from ..data.rows import ImageRows
from ..metrics.base import LocalMetric
from ..metrics.retrieval import BOTH, GALLERY, QUERY, RetrievalScores
from ..models.images import to_pil
from ..models.transreid import UNKNOWN
from ..plots.figure import shortened
from ..plots.matches import plot_matches
from ..training.identity_sampler import IdentitySampler
from ..training.task import REFERENCES, Task
from .classes import checked_classes, model_ids
from .prediction import read_batches

_GALLERY_BATCH_SIZE = 32
_SMALL_WIDTH = 128

_USAGE = """
from transformers import AutoImageProcessor, AutoModel

SOURCE
processor = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=True)
model = AutoModel.from_pretrained(name, revision=revision, trust_remote_code=True)
vectors = model(**processor(["photo.jpg", "photo.jpg"], return_tensors="pt")).pooler_output
print(vectors[0] @ vectors[1])  # up to 1, for two pictures of one identity
"""


def _ids(names: Sequence[str | None], known: list[str]) -> Tensor:
    return torch.tensor([known.index(name) if name in known else UNKNOWN for name in names])


class Reidentification(Task):
    name, family = "reid", "TransReID"
    auto_class = AutoModelForImageClassification
    main_metric = "map"
    other_metrics = ("rank1", "rank5", "rank10")
    hub_task, usage = "image-feature-extraction", _USAGE
    predict_options = ("gallery", "top_k")
    data_options = {"boxes": False, "hold_out_classes": True}
    unsupported = ("mixup_alpha", "cutmix_alpha", "class_weights", "num_preview_images", "lora_rank")

    _gallery: tuple[list[Path], Tensor] | None = None

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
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
            raise ValueError("batches are drawn by identity, which a stream cannot do; leave streaming off")
        identities = checked_classes(dataset)
        if is_multi_label(dataset):
            raise ValueError("each picture needs one identity, not a list")
        return identities

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        batch_size = self.config.images_per_identity * min(8, self.config.num_labels)
        epochs, least_steps = (10, 100) if pretrained else (60, 1000)
        defaults = {
            "per_device_train_batch_size": batch_size,
            "num_train_epochs": max(epochs, math.ceil(least_steps / max(1, num_images // batch_size))),
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "horizontal_flip": 0.5,
            "random_shift": min(self.processor.output_size or (0,)) // 12,
            "random_erasing": 0.5,
        }
        if pretrained and self.config.hidden_size > _SMALL_WIDTH:
            defaults.update(learning_rate=1e-4, layer_decay=0.85, head_learning_rate=2e-3, auto_bf16=True)
        return defaults

    def can_score(self, dataset: Dataset) -> bool:
        return "label" in dataset.features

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

    def metric(self) -> LocalMetric:
        return RetrievalScores()

    def summarise(self, logits: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return logits.float(), batch[REFERENCES]

    def _vectors(self, model: Any, pictures: Sequence[Tensor], files: Sequence[Path]) -> Tensor:
        camera_ids = _ids([place_name(camera_in(file.name)) for file in files], self.config.cameras)
        return model(**self.inputs(model, pictures), camera_ids=camera_ids.to(model.device)).embeddings.float()

    def _read_gallery(self, model: Any, folder: str | os.PathLike) -> tuple[list[Path], Tensor]:
        files, vectors = expand_paths([folder]), []
        for batch in read_batches(self.processor, files, _GALLERY_BATCH_SIZE):
            if errors := [picture for picture in batch.values() if isinstance(picture, Exception)]:
                raise errors[0]
            vectors.append(
                self._vectors(model, [each for each in batch.values() if isinstance(each, Tensor)], [*batch])
            )
        return files, torch.cat(vectors)

    def predict(
        self,
        model: Any,
        pictures: Sequence[Tensor],
        outputs: Sequence[Path],
        gallery: str | os.PathLike | None = None,
        top_k: int = 10,
    ) -> list[dict[str, Any]]:
        if gallery is None:
            raise ValueError("a reid model ranks pictures for each query: name their folder with gallery")
        if top_k < 1:
            raise ValueError(f"top_k={top_k} must be at least 1")
        files, vectors = self._gallery = self._gallery or self._read_gallery(model, gallery)
        nearest = (self._vectors(model, pictures, outputs) @ vectors.T).topk(min(top_k, len(files)))
        records = []
        for picture, stem, scores, indices in zip(pictures, outputs, *(each.tolist() for each in nearest), strict=True):
            found = [(files[index], score) for index, score in zip(indices, scores, strict=True)]
            shown = [to_pil(each) for each in (picture, *(self.processor.read(file) for file, _ in found))]
            titles = [
                f"{score:.2f}\n{shortened(file.parent.name, 20)}\n{shortened(file.name, 20)}" for file, score in found
            ]
            drawing = stem.with_name(f"{stem.name}_matches.png")
            drawing.parent.mkdir(parents=True, exist_ok=True)
            plot_matches(shown, [f"query\n{shortened(stem.name, 20)}", *titles], drawing)
            matches = [{"path": str(file), "similarity": score} for file, score in found]
            records.append({"matches": matches, "drawing": str(drawing)})
        return records
