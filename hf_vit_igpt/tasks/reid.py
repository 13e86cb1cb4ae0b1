"""The `reid` task: finding the same person, vehicle or object again, among identities that training never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict, IterableDataset
from torch import Tensor
from torch.utils.data import Sampler

from ..data.classes import checked_classes
from ..data.decoding import Decoded
from ..data.identities import IdentityRows, camera_in, place_name, places_in
from ..data.identity_sampler import IdentitySampler
from ..data.label_maps import LabelMap
from ..data.labels import is_multi_label, match_classes
from ..data.rows import ImageRows
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.retrieval import BOTH, GALLERY, QUERY, RetrievalScores
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.transreid import UNKNOWN, TransReIDForReidentification
from .base.data import REFERENCES, Batch, TaskData
from .base.features import SMALL_WIDTH
from .base.inference import Model, TaskInference
from .base.options import CROPS_AND_COLORS, FINE_TUNING, FLIPS
from .base.task import HIGHER, Task
from .base.training import Duration, TaskDefaults, TaskTraining
from .similarity.search import SEARCH_OPTIONS

_MAX_IDENTITIES_PER_BATCH = 8


def _to_ids(names: Sequence[str | None], known_names: list[str]) -> Tensor:
    return torch.tensor([known_names.index(name) if name in known_names else UNKNOWN for name in names])


def _identities_in(dataset: Dataset) -> list[int]:
    """The labels that the dataset uses, in order."""
    if isinstance(dataset, IterableDataset):
        raise InputError("batches are sampled by identity, which a stream cannot do; leave streaming off")
    _, used_labels = checked_classes(dataset)
    if is_multi_label(dataset):
        raise InputError("each image needs one identity, not a list")
    return used_labels


class ReidData(TaskData):
    """The model knows its identities by number alone, since they are often people's names and a config is shared."""

    data_options = {"target": "labels", "hold_out_classes": True}

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        train = data["train"]
        num_identities = len(_identities_in(train))
        if num_identities < 2:
            raise InputError("the training data has only one identity, and each batch needs two to tell apart")
        return {
            "id2label": {index: f"LABEL_{index}" for index in range(num_identities)},
            "cameras": places_in(train, "camera"),
            "views": places_in(train, "view"),
        }

    def batches_per_epoch(self, num_images: int, batch_size: int) -> int:
        return num_images // batch_size

    def can_score(self, dataset: Dataset) -> bool:
        """Some identity must have been seen twice, and by different cameras if the data has cameras."""
        if "label" not in dataset.features:
            return False
        if isinstance(dataset, IterableDataset) or is_multi_label(dataset):
            return True  # `rows` refuses these, with the reason
        labels = dataset["label"][:]
        cameras = dataset["camera"][:] if "camera" in dataset.features else [None] * len(labels)
        sightings = set()
        for row, (label, camera) in enumerate(zip(labels, cameras, strict=True)):
            sightings.add((label, place_name(camera) or row))
        return len(sightings) > len(set(labels))

    def rows(self, dataset: Dataset) -> ImageRows:
        _identities_in(dataset)
        return IdentityRows(dataset)

    def sampler(self, rows: ImageRows, seed: int, batch_size: int, num_processes: int) -> Sampler:
        """Only rows that are trained on get a sampler, so this is where their identities are numbered for the model."""
        rows.class_ids = self._model_ids(rows.source)
        return IdentitySampler(rows, seed, batch_size, self.config.images_per_identity, num_processes)

    def _model_ids(self, dataset: Dataset) -> dict[int, int]:
        """The model's class for each label. Identities are matched by name only if the user gave the model names."""
        labels = _identities_in(dataset)
        if self.config.class_names[0] != "LABEL_0":
            names, _ = checked_classes(dataset)
            return match_classes(names, self.config.class_names, labels)
        if len(labels) > self.config.num_labels:
            raise InputError(
                f"the data has {len(labels):,} identities, but the model has num_labels={self.config.num_labels}"
            )
        return {label: model_id for model_id, label in enumerate(labels)}

    def collate(self, examples: Sequence[Any]) -> Batch:
        batch = self.collate_inputs(examples)
        batch["camera_ids"] = _to_ids([example.camera for example in examples], self.config.cameras)
        batch["view_ids"] = _to_ids([example.view for example in examples], self.config.views)
        if examples[0].training:
            batch["labels"] = torch.tensor([example.label for example in examples])
            return batch
        roles = {None: BOTH, True: QUERY, False: GALLERY}
        references = [(example.label, example.camera_number, roles[example.is_query]) for example in examples]
        batch[REFERENCES] = torch.tensor(references)  # (batch, 3)
        return batch


class ReidTraining(TaskTraining):
    def keeps_head(self, class_names: list[str], saved_config: VisionConfig) -> bool:
        """Identities have no names, so nothing shows that a trained head has the same ones."""
        return False

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        identities_per_batch = min(_MAX_IDENTITIES_PER_BATCH, model.config.num_labels)
        arguments = {
            "per_device_train_batch_size": model.config.images_per_identity * identities_per_batch,
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "random_shift": min(processor.output_size or (0,)) // 12,
            "random_erasing": 0.5,
        }
        if not self.request.is_pretrained:
            return TaskDefaults(Duration(epochs=60, min_steps=1000), arguments)
        if model.config.hidden_size > SMALL_WIDTH:
            arguments.update(learning_rate=1e-4, layer_decay=0.85, head_learning_rate=2e-3, auto_bf16=True)
        return TaskDefaults(Duration(epochs=10, min_steps=100), arguments)


class ReidInference(TaskInference):
    def metric(self) -> LocalMetric:
        return RetrievalScores()

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits.float(), batch[REFERENCES]

    def embed_for_search(self, model: Model, images: Sequence[Decoded]) -> Tensor:
        """With the cameras that Market-style file names give."""
        cameras = [place_name(camera_in(Path(image.path or "").name)) for image in images]
        camera_ids = _to_ids(cameras, self.config.cameras).to(model.device)
        return model(**self.inputs(model, images), camera_ids=camera_ids).embeddings.float()

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"output_kind": "embedding"}


REID = Task(
    name="reid",
    model_classes=(TransReIDForReidentification,),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(("map", "rank1", "rank5", "rank10"), HIGHER),
    data=ReidData,
    training=ReidTraining,
    inference=ReidInference,
    usage=auto_class_usage(
        "image-feature-extraction",
        "AutoModel",
        'vectors = model(**processor(["photo.jpg", "photo.jpg"], return_tensors="pt")).pooler_output\n'
        "print(vectors[0] @ vectors[1])  # up to 1, for two images of one identity",
    ),
    training_arguments=(
        *FLIPS,
        *CROPS_AND_COLORS,
        *FINE_TUNING,
        "random_shift",
        "randaugment_magnitude",
        "random_erasing",
        "label_smoothing_factor",
    ),
    predict_options=SEARCH_OPTIONS,
)
