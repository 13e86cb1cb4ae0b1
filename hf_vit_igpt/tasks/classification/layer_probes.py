"""The work of `probe`: a linear probe on each layer of a frozen model, beside two baselines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import Tensor
from tqdm import tqdm

from ...data.classes import classes_of, labelled_rows
from ...data.labels import is_multi_label
from ...data.rows import Example
from ...data.splits import with_validation
from ...hub.loading import ModelClass
from ...models.base_config import height_and_width
from ...models.base_processor import VisionImageProcessor, resize
from ...models.errors import InputError
from ...models.images import to_bytes
from ..base.data import TaskData
from ..base.features import map_batches
from ..base.inference import Model, TaskInference
from ..image_level.features import LinearHead
from .linear_probe import fit_linear_probe

RAW_PIXELS = "raw_pixels"
_MAX_RAW_SIDE = 32  # larger images shrink to this for the probe on raw pixels
_C_VALUES = (0.001, 0.01, 0.1, 1.0, 10.0)
_MAX_ITERATIONS = 500
_SELECTION_FRACTION = 0.1


class ProbeSplits(NamedTuple):
    splits: DatasetDict  # `train` fits the probes, `validation` chooses among them, and `test` is scored
    scored_name: str  # the name that the scored split has in the data


@dataclass(frozen=True)
class LayerFeatures:
    """The features of one split."""

    by_source: Mapping[str, Tensor]  # for each backbone and for the raw pixels: (layers, images, dimensions)
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class LayerProbe:
    layer: int
    probe: LinearHead
    C: float
    accuracy: float
    validation_accuracy: float

    def scores(self) -> dict[str, Any]:
        return {
            "layer": self.layer,
            "accuracy": self.accuracy,
            "validation_accuracy": self.validation_accuracy,
            "inverse_regularization": self.C,
        }


def make_probe_splits(splits: DatasetDict, max_train_images: int | None, seed: int) -> ProbeSplits:
    if "train" not in splits:
        raise InputError(f"the data has no train split, only {', '.join(splits)}")
    classes_of(splits["train"], {})
    if is_multi_label(splits["train"]):
        raise InputError("probe needs one label for each image, not a list")
    has_test_labels = "test" in splits and "label" in splits["test"].features
    if not has_test_labels and "validation" in splits:
        # The split that is scored must choose nothing, so the choice is made on a further part of the training set.
        splits = with_validation({"train": splits["train"], "test": splits["validation"]}, _SELECTION_FRACTION, seed)
    if len(splits) < 3:
        raise InputError("probe needs images to fit, to choose a layer and to score; these are too few to split")
    if max_train_images is not None and max_train_images < len(splits["train"]):
        kept_rows = np.random.default_rng(seed).permutation(len(splits["train"]))[:max_train_images]
        splits["train"] = splits["train"].select(kept_rows)
    return ProbeSplits(splits, "test" if has_test_labels else "validation")


def _collate(task_data: TaskData, examples: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """The model's input, the raw pixels and the labels."""
    images = [task_data.resize_and_crop(example) for example in examples]
    (inputs,) = task_data.processor.encode(images).values()
    model_size = task_data.processor.output_size or (_MAX_RAW_SIDE, _MAX_RAW_SIDE)
    raw_size = height_and_width([min(_MAX_RAW_SIDE, side) for side in model_size])
    raw_pixels = torch.stack([to_bytes(resize(image, raw_size)).flatten() for image in images])
    return inputs, raw_pixels, torch.tensor([example.label for example in examples])


def extract_layer_features(
    backbones: Mapping[str, Model],
    processor: VisionImageProcessor,
    dataset: Dataset,
    *,
    title: str,
    batch_size: int,
    num_workers: int | None,
) -> LayerFeatures:
    """The pooled features of every layer of every backbone, in one pass over the images."""
    first_backbone = next(iter(backbones.values()))
    config = first_backbone.config
    layers = range(config.num_hidden_layers + 1)

    def forward(batch: tuple[Tensor, Tensor, Tensor]) -> LayerFeatures:
        inputs, raw_pixels, labels = batch
        by_source = {RAW_PIXELS: raw_pixels[None].float().cpu()}
        for name, backbone in backbones.items():
            by_source[name] = torch.stack(backbone.features(inputs, layers, form="pooled")).cpu()
        return LayerFeatures(by_source, labels.cpu())

    parts = defaultdict(list)
    labels = []
    for features in map_batches(
        first_backbone,
        labelled_rows(dataset, config),
        collate=partial(_collate, TaskData(config, processor)),
        forward=forward,
        title=title,
        batch_size=TaskInference(config, processor).batch_size(batch_size),
        num_workers=num_workers,
    ):
        labels.append(features.labels)
        for name, values in features.by_source.items():
            parts[name].append(values)
    return LayerFeatures({name: torch.cat(values, dim=1) for name, values in parts.items()}, torch.cat(labels))


def probe_layers(features: Mapping[str, LayerFeatures], source: str, num_classes: int) -> list[LayerProbe]:
    """A probe for each layer of `source`, with the regularisation that does best on the validation split."""
    num_layers = len(features["train"].by_source[source])
    layers = tqdm(range(num_layers), f"Probes of {source}", leave=False, delay=2)
    return [_probe_layer(features, source, layer, num_classes) for layer in layers]


def _probe_layer(features: Mapping[str, LayerFeatures], source: str, layer: int, num_classes: int) -> LayerProbe:
    def accuracy(probe: LinearHead, split: str) -> float:
        predictions = probe(features[split].by_source[source][layer]).argmax(1)
        return float((predictions == features[split].labels).double().mean())

    vectors = features["train"].by_source[source][layer]
    # Each dimension is standardised, but one that is constant except for rounding must not be blown up into a signal.
    scale = torch.maximum(vectors.std(0, correction=0), 1e-4 * vectors.mean(0).abs())
    scale = scale.where(scale > 0, 1.0)
    prior = LinearHead.zeros(num_classes, vectors.shape[1])
    probes = {
        C: fit_linear_probe(
            vectors, features["train"].labels, prior, C, feature_scale=scale, max_iterations=_MAX_ITERATIONS
        )
        for C in _C_VALUES
    }
    best_C = max(probes, key=lambda C: accuracy(probes[C], "validation"))
    return LayerProbe(
        layer=layer,
        probe=probes[best_C],
        C=best_C,
        accuracy=accuracy(probes[best_C], "test"),
        validation_accuracy=accuracy(probes[best_C], "validation"),
    )


def choose_layer(probes: Sequence[LayerProbe]) -> LayerProbe:
    return max(probes, key=lambda probe: probe.validation_accuracy)


def build_classifier(classifier_class: ModelClass, backbone: Model, chosen: LayerProbe) -> Model:
    """The backbone up to the chosen layer, with the probe as its head. This truncates `backbone`."""
    backbone.truncate(chosen.layer)
    model = classifier_class(backbone.config)
    model.config.task = "classification"
    model.base_model.load_state_dict(backbone.state_dict())
    chosen.probe.copy_to(model.classifier)
    return model
