"""`probe`: how well a linear classifier does on each layer of a frozen model."""

import copy
import os
from typing import Any

from datasets import Dataset
from PIL import Image
from transformers import AutoModel, AutoModelForImageClassification, set_seed

from ..console import print_status
from ..data.classes import classes_of
from ..data.loading import DATA_OPTIONS, Source, load_images
from ..data.processor_fitting import fit_pretrained_processor
from ..data.split_record import SplitRecord
from ..data.summary import describe
from ..global_state import restore_global_state
from ..hardware import resolve_device
from ..hub.loading import load_processor, load_weights, saved_family
from ..models.auto import Family
from ..models.backbone import BackboneMixin
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, UnusedOptionError
from ..outputs.files import output_file, write
from ..outputs.folders import OutputFolder, open_output_folder, save
from ..outputs.ownership import DESCRIPTION, MODEL, RESULTS_NAME
from ..plots.probes import plot_probes
from ..ranges import checks_arguments
from ..tasks.base.inference import Model
from ..tasks.base.results import Plotted
from ..tasks.classification.layer_probes import (
    RAW_PIXELS,
    LayerProbe,
    build_classifier,
    choose_layer,
    extract_layer_features,
    make_probe_splits,
    probe_layers,
)
from ..tasks.loading import Device, ModelSource, as_saved_model

_PLOT_NAME = "probe.png"


class ProbeScores(Plotted, dict):
    """What `hf-vit-igpt probe` prints. `plot` gives the accuracy by layer."""

    def plot(self) -> Image.Image:
        return plot_probes(self)


@checks_arguments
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
    if overwrite_output_dir and output_dir is None:
        raise UnusedOptionError("overwrite_output_dir", "would do nothing without output_dir")
    target_device = resolve_device(device)
    plot_file = output_file(plot) if plot else None
    data_options = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    with open_output_folder(output_dir) as folder, as_saved_model(model, processor) as source:
        family = saved_family(source)
        _check_family(family, options)
        if folder is not None:
            _check_folder(folder, family, overwrite_output_dir, writes_plot=plot_file is None)
        images = load_images(data, **{"target": "labels", **data_options})
        splits, scored_name = make_probe_splits(images, max_train_images, seed)
        print_status(describe(splits))

        backbone, processor = _load_backbone(family, source, splits["train"], options)
        set_seed(seed)
        untrained = type(backbone)(copy.deepcopy(backbone.config)).eval()
        backbones = {"trained": backbone.to(target_device), "untrained": untrained.to(target_device)}
        features = {
            name: extract_layer_features(
                backbones,
                processor,
                dataset,
                title=f"Features of {name}",
                batch_size=batch_size,
                num_workers=dataloader_num_workers,
            )
            for name, dataset in splits.items()
        }
        probes = {name: probe_layers(features, name, backbone.config.num_labels) for name in (*backbones, RAW_PIXELS)}

        results = ProbeScores(split=scored_name, num_images=len(splits["test"]), **_summarise(probes["trained"]))
        results["untrained"] = _summarise(probes["untrained"])
        results[RAW_PIXELS] = {name: value for name, value in probes[RAW_PIXELS][0].scores().items() if name != "layer"}
        if plot_file is not None:
            results["plot"] = str(plot_file)
        elif folder is not None:
            results["plot"] = str(folder.path / _PLOT_NAME)

        if folder is not None:
            classifier_class = family.models[AutoModelForImageClassification]
            with folder.replacing(MODEL, DESCRIPTION) as staging:
                build_classifier(classifier_class, backbone, choose_layer(probes["trained"])).save_pretrained(staging)
                processor.save_pretrained(staging)
                SplitRecord.from_splits(splits["train"], images["validation"]).save(staging)
                write(staging / RESULTS_NAME, results)
                if plot_file is None:
                    write(staging / _PLOT_NAME, results.plot())
    if plot_file is not None:
        save(plot_file, results.plot())
    return results


def _check_family(family: Family, config_fields: dict[str, Any]) -> None:
    if not issubclass(family.models[AutoModel], BackboneMixin):
        raise InputError(f"probe does not apply to {family.name}; train with --freeze_backbone to fit a head alone")
    unknown = config_fields.keys() - {field.name for field in family.config_class.own_fields()}
    if unknown:
        raise InputError(f"{', '.join(sorted(unknown))} does not apply to {family.name}")


def _check_folder(folder: OutputFolder, family: Family, overwrite: bool, writes_plot: bool) -> None:
    folder.check_free(overwrite)
    code_files = [*family.models[AutoModelForImageClassification]._code_files(), *family.processor_class._code_files()]
    names = [*(file.name for file in code_files), "config.json", RESULTS_NAME]
    if writes_plot:
        names.append(_PLOT_NAME)
    folder.check(names)


def _load_backbone(
    family: Family, source: str, train: Dataset, config_fields: dict[str, Any]
) -> tuple[Model, VisionImageProcessor]:
    """The backbone, with the config of the classifier that its probe can become."""
    processor, matching_fields = load_processor(family, source).for_fine_tuning(config_fields)
    overrides = {
        **family.config_class.from_pretrained(source).probe_fields,
        **matching_fields,
        **config_fields,
        "id2label": classes_of(train, {}),
        "problem_type": "single_label_classification",
    }
    backbone = load_weights(family.models[AutoModel], source, **overrides)
    return backbone, fit_pretrained_processor(processor, train, seed=0)


def _summarise(probes: list[LayerProbe]) -> dict[str, Any]:
    return {**choose_layer(probes).scores(), "layers": [probe.scores() for probe in probes]}
