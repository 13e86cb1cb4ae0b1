"""`probe`: how well a linear classifier does on each layer of a frozen model."""

import copy
import json
import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import AutoModel, AutoModelForImageClassification, set_seed

from ..data.labels import is_multi_label
from ..data.loading import Source, load_images
from ..data.splits import with_validation
from ..data.summary import describe
from ..hardware import default_device
from ..models.backbone import BackboneMixin
from ..models.base_processor import resize
from ..models.images import to_bytes
from ..plots.probes import plot_probes
from ..training.linear_probe import Labelled, LinearProbe, fit_probe
from ..training.model_card import remove_card
from .classes import classes_of, labelled_rows
from .opening import ModelSource, load_weights, saved_family
from .run_folder import check_free
from .sampling import picture_path
from .training_run import DATA_OPTIONS

logger = logging.getLogger(__name__)

_RAW_SIDE = 32  # larger pictures shrink to this for the raw-pixel probe

# For each of "trained", "untrained" and "raw_pixels": a list of layers.
Features = dict[str, list[Labelled]]


def probe(
    model: ModelSource,
    data: Source,
    *,
    output_dir: str | os.PathLike | None = None,
    overwrite_output_dir: bool = False,
    plot: str | os.PathLike | None = None,
    max_train_images: int | None = None,
    batch_size: int = 32,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Fit a probe to every layer, choose one on validation data, and score it beside two baselines.

    `options` are arguments of `load_images`, or config fields such as `pooling`. With `output_dir`, the model up to
    the chosen layer is saved with the probe as an ordinary classifier.
    """
    family = saved_family(model)
    if not issubclass(family.models[AutoModel], BackboneMixin):
        raise ValueError(f"probe does not apply to {family.name}; train with --freeze_backbone to fit a head alone")
    loading = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    if unknown := options.keys() - {field.name for field in family.config_class.own_fields()}:
        raise ValueError(f"{', '.join(sorted(unknown))} does not apply to {family.name}")
    if output_dir is not None:
        check_free(Path(output_dir), overwrite_output_dir)
    splits, scored_split = _three_splits(load_images(data, **{"boxes": False, **loading}), max_train_images, seed)
    logger.info(describe(splits))
    plot_path = picture_path(plot or Path(output_dir or "") / "probe.png")

    processor, matching = family.processor_class.from_pretrained(model).for_fine_tuning(options)
    classes = {"id2label": classes_of(splits["train"], {}), "problem_type": "single_label_classification"}
    overrides = {**family.config_class.probe_fields, **matching, **options, **classes}
    trained = load_weights(family.models[AutoModel], model, **overrides).to(default_device())
    set_seed(seed)
    backbones = {
        "trained": trained,
        "untrained": type(trained)(copy.deepcopy(trained.config)).to(trained.device).eval(),
    }
    features = {name: _extract(backbones, processor, dataset, batch_size, name) for name, dataset in splits.items()}

    best, scores = _fit_layers(features, "trained", trained.config.num_labels)
    results = {"split": scored_split, "num_images": len(splits["test"]), **scores}
    for baseline in ("untrained", "raw_pixels"):
        results[baseline] = _fit_layers(features, baseline, trained.config.num_labels)[1]
    del results["raw_pixels"]["layer"], results["raw_pixels"]["layers"]
    plot_probes(results, plot_path)
    results["plot"] = str(plot_path)
    if output_dir is not None:
        remove_card(Path(output_dir))
        classifier_class = family.models[AutoModelForImageClassification]
        _as_classifier(classifier_class, trained, results["layer"], best).save_pretrained(output_dir)
        processor.save_pretrained(output_dir)
        (Path(output_dir) / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results


def _three_splits(splits: DatasetDict, max_train_images: int | None, seed: int) -> tuple[DatasetDict, str]:
    """Splits to fit, choose and score on, and the name that the last has in the data."""
    if "train" not in splits:
        raise ValueError(f"the data has no train split, only {', '.join(splits)}")
    classes_of(splits["train"], {})
    if is_multi_label(splits["train"]):
        raise ValueError("probe needs one label for each image, not a list")
    scored_split = "test" if "test" in splits and "label" in splits["test"].features else "validation"
    if scored_split == "validation" and "validation" in splits:
        # The split that is scored must choose nothing, so the choice is made on a further part of the training set.
        splits = with_validation({"train": splits["train"], "test": splits["validation"]}, 0.1, seed)
    if len(splits) < 3:
        raise ValueError("probe needs images to fit, to choose a layer and to score; these are too few to split")
    if max_train_images is not None and max_train_images < len(splits["train"]):
        if max_train_images < 2:
            raise ValueError(f"max_train_images={max_train_images} must be at least 2")
        kept = np.random.default_rng(seed).permutation(len(splits["train"]))[:max_train_images]
        splits["train"] = splits["train"].select(kept)
    return splits, scored_split


@torch.no_grad()
def _extract(backbones: dict[str, Any], processor: Any, dataset: Dataset, batch_size: int, split: str) -> Features:
    """Every layer's pooled features, in one pass over the images."""
    config = backbones["trained"].config
    parts, labels = defaultdict(list), []
    batches = DataLoader(labelled_rows(dataset, config), batch_size, collate_fn=list)
    for examples in tqdm(batches, f"Features of {split}", unit="batch", leave=False):
        frames = [processor.frame(processor.read(example.image)) for example in examples]
        (inputs,) = processor.encode(frames).values()
        for name, backbone in backbones.items():
            layers = backbone.features(inputs.to(backbone.device), range(config.num_hidden_layers + 1), form="pooled")
            parts[name].append(torch.stack(layers).cpu())  # (layers, batch, dimensions)
        raw_size = min(_RAW_SIDE, frames[0].shape[-2]), min(_RAW_SIDE, frames[0].shape[-1])
        raw = torch.stack([to_bytes(resize(frame, raw_size)).flatten() for frame in frames])
        parts["raw_pixels"].append(raw[None].float())
        labels += [example.label for example in examples]
    return {name: [(layer, np.array(labels)) for layer in torch.cat(part, 1).numpy()] for name, part in parts.items()}


def _fit_layers(features: dict[str, Features], kind: str, num_classes: int) -> tuple[LinearProbe, dict[str, Any]]:
    train, validation, test = (features[split][kind] for split in ("train", "validation", "test"))
    probes, scores = [], []
    for layer in tqdm(range(len(train)), f"Probes of {kind}", leave=False):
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


def _as_classifier(classifier_class: Any, backbone: Any, layer: int, fitted: LinearProbe) -> Any:
    backbone.truncate(layer)
    model = classifier_class(backbone.config)
    model.base_model.load_state_dict(backbone.state_dict())
    model.classifier.load_state_dict({"weight": torch.from_numpy(fitted.weight), "bias": torch.from_numpy(fitted.bias)})
    return model
