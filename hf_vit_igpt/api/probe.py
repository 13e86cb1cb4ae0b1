"""`probe`: how well a linear classifier does on each layer of a frozen model."""

import copy
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from PIL import Image
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModel, AutoModelForImageClassification, set_seed

from ..data.classes import classes_of, labelled_rows
from ..data.labels import is_multi_label
from ..data.loading import DATA_OPTIONS, Source, load_images
from ..data.rows import Example
from ..data.splits import SPLITS, with_validation
from ..data.summary import describe
from ..data.workers import read_batches
from ..global_state import restore_global_state
from ..hardware import resolve_device
from ..hub.loading import ModelClass, load_processor, load_weights, saved_family
from ..models.backbone import BackboneMixin
from ..models.base_config import height_and_width
from ..models.base_processor import VisionImageProcessor, resize
from ..models.errors import InputError
from ..models.images import to_bytes
from ..outputs.files import output_file, write
from ..outputs.folders import OutputFolder, save
from ..outputs.ownership import DESCRIPTION, MODEL
from ..plots.probes import plot_probes
from ..tasks.results import Plotted
from ..tasks.task import Model, TaskData, TaskInference
from ..training.console import print_status
from ..training.linear_probe import Labelled, LinearProbe, fit_probe
from .loading import Device, ModelSource, as_saved_model

_RAW_SIDE = 32  # larger images shrink to this for the raw-pixel probe

# For each of "trained", "untrained" and "raw_pixels": a list of layers.
Features = dict[str, list[Labelled]]


class ProbeScores(Plotted, dict):
    """What `hf-vit-igpt probe` prints. `plot` gives the accuracy by layer."""

    def plot(self) -> Image.Image:
        return plot_probes(self)


@restore_global_state()
def probe(
    model: ModelSource,
    data: Source,
    *,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    output_dir: str | os.PathLike | None = None,
    overwrite_output_dir: bool = False,
    plot: str | os.PathLike | None = None,
    max_train_images: int | None = None,
    batch_size: int = 32,
    dataloader_num_workers: int | None = None,
    seed: int = 0,
    **options: Any,
) -> ProbeScores:
    """Fit a linear classifier to every layer, choose one on validation data, and score it beside two baselines.

    Args:
        model: A ViT or an iGPT, as for `Predictor`, with `processor`, `device` and `batch_size`.
        dataloader_num_workers: As for `evaluate`.
        data: Anything that `load_images` takes.
        output_dir: Gets the model up to the chosen layer, with its probe, as an ordinary classifier.
        plot: A file for the plot. With `output_dir`, it is `probe.png` there.
        max_train_images: Fit on a random subset of this size.
        **options: Arguments of `load_images`, or config fields such as `pooling`.
    """
    place, plot_file = resolve_device(device), plot and output_file(plot)
    loading = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    with as_saved_model(model, processor) as source:
        family = saved_family(source)
        if not issubclass(family.models[AutoModel], BackboneMixin):
            raise InputError(f"probe does not apply to {family.name}; train with --freeze_backbone to fit a head alone")
        if unknown := options.keys() - {field.name for field in family.config_class.own_fields()}:
            raise InputError(f"{', '.join(sorted(unknown))} does not apply to {family.name}")
        classifier_class = family.models[AutoModelForImageClassification]
        if folder := output_dir and OutputFolder(output_dir):
            folder.check_free(overwrite_output_dir)
            code = [file.name for part in (classifier_class, family.processor_class) for file in part._code_files()]
            folder.check([*code, "config.json", "results.json", *["probe.png"] * (not plot)])
        splits, scored_split = _three_splits(
            load_images(data, **{"target": "labels", **loading}), max_train_images, seed
        )
        print_status(describe(splits))
        processor, matching = load_processor(family, source).for_fine_tuning(options)
        classes = {"id2label": classes_of(splits["train"], {}), "problem_type": "single_label_classification"}
        overrides = {**family.config_class.from_pretrained(source).probe_fields, **matching, **options, **classes}
        trained = load_weights(family.models[AutoModel], source, **overrides).to(place)
    set_seed(seed)
    backbones = {"trained": trained, "untrained": type(trained)(copy.deepcopy(trained.config)).to(place).eval()}
    features = {
        name: _extract(backbones, processor, dataset, batch_size, name, dataloader_num_workers)
        for name, dataset in splits.items()
    }

    best, scores = _fit_layers(features, "trained", trained.config.num_labels)
    results = ProbeScores(split=scored_split, num_images=len(splits["test"]), **scores)
    for baseline in ("untrained", "raw_pixels"):
        results[baseline] = _fit_layers(features, baseline, trained.config.num_labels)[1]
    del results["raw_pixels"]["layer"], results["raw_pixels"]["layers"]
    if plot_file or folder:
        results["plot"] = str(plot_file or Path(output_dir or "").expanduser() / "probe.png")
    if folder:
        with folder.replacing(MODEL, DESCRIPTION) as staging:
            _as_classifier(classifier_class, trained, results["layer"], best).save_pretrained(staging)
            processor.save_pretrained(staging)
            write(staging / "results.json", results)
            if not plot_file:
                write(staging / "probe.png", results.plot())
    if plot_file:
        save(plot_file, results.plot())
    return results


def _three_splits(splits: DatasetDict, max_train_images: int | None, seed: int) -> tuple[DatasetDict, str]:
    """Splits to fit, choose and score on, and the name that the last has in the data."""
    if "train" not in splits:
        raise InputError(f"the data has no train split, only {', '.join(splits)}")
    classes_of(splits["train"], {})
    if is_multi_label(splits["train"]):
        raise InputError("probe needs one label for each image, not a list")
    scored_split = "test" if "test" in splits and "label" in splits["test"].features else "validation"
    if scored_split == "validation" and "validation" in splits:
        # The split that is scored must choose nothing, so the choice is made on a further part of the training set.
        splits = with_validation({"train": splits["train"], "test": splits["validation"]}, 0.1, seed)
    if len(splits) < 3:
        raise InputError("probe needs images to fit, to choose a layer and to score; these are too few to split")
    if max_train_images is not None and max_train_images < len(splits["train"]):
        if max_train_images < 2:
            raise InputError(f"max_train_images={max_train_images} must be at least 2")
        kept = np.random.default_rng(seed).permutation(len(splits["train"]))[:max_train_images]
        splits["train"] = splits["train"].select(kept)
    return splits, scored_split


def _collate(task_data: TaskData, examples: Sequence[Example]) -> tuple[Tensor, Tensor, list[Any]]:
    """The model's input, the raw pixels and the labels."""
    frames = [task_data.resize_and_crop(example) for example in examples]
    (inputs,) = task_data.processor.encode(frames).values()
    size = height_and_width([min(_RAW_SIDE, side) for side in task_data.processor.output_size or (_RAW_SIDE,) * 2])
    raw = torch.stack([to_bytes(resize(frame, size)).flatten() for frame in frames])
    return inputs, raw, [example.label for example in examples]


@torch.no_grad()
def _extract(
    backbones: dict[str, Model],
    processor: VisionImageProcessor,
    dataset: Dataset,
    batch_size: int,
    split: str,
    workers: int | None,
) -> Features:
    """Every layer's pooled features, in one pass over the images."""
    config, device = backbones["trained"].config, backbones["trained"].device
    parts, labels, size = defaultdict(list), [], TaskInference(config, processor).batch_size(batch_size)
    rows, collate = labelled_rows(dataset, config), partial(_collate, TaskData(config, processor))
    for inputs, raw, classes in read_batches(rows, size, collate, f"Features of {split}", device, workers):
        for name, backbone in backbones.items():
            layers = backbone.features(inputs.to(device), range(config.num_hidden_layers + 1), form="pooled")
            parts[name].append(torch.stack(layers).cpu())  # (layers, batch, dimensions)
        parts["raw_pixels"].append(raw[None].float())
        labels += classes
    return {name: [(layer, np.array(labels)) for layer in torch.cat(part, 1).numpy()] for name, part in parts.items()}


def _fit_layers(features: dict[str, Features], kind: str, num_classes: int) -> tuple[LinearProbe, dict[str, Any]]:
    train, validation, test = (features[split][kind] for split in SPLITS)
    probes, scores = [], []
    for layer in tqdm(range(len(train)), f"Probes of {kind}", leave=False, delay=2):
        fitted = fit_probe(train[layer], validation[layer], num_classes)
        probes.append(fitted)
        scores.append(
            {
                "layer": layer,
                "accuracy": fitted.accuracy(test[layer]),
                "validation_accuracy": fitted.accuracy(validation[layer]),
                "inverse_regularization": fitted.inverse_strength,
            }
        )
    best = max(range(len(scores)), key=lambda layer: scores[layer]["validation_accuracy"])
    return probes[best], {**scores[best], "layers": scores}


def _as_classifier(classifier_class: ModelClass, backbone: Model, layer: int, fitted: LinearProbe) -> Model:
    backbone.truncate(layer)
    model = classifier_class(backbone.config)
    model.config.task = "classification"
    model.base_model.load_state_dict(backbone.state_dict())
    model.classifier.load_state_dict({"weight": torch.from_numpy(fitted.weight), "bias": torch.from_numpy(fitted.bias)})
    return model
