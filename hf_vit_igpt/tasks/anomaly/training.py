"""Training an anomaly detector. It takes no gradient steps: the backbone runs once over each image."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict

from ...console import print_status
from ...data.anomalies import IS_ANOMALOUS
from ...data.groups import group_numbers
from ...distributed import world_size
from ...hub.loading import ModelClass, read_config
from ...metrics.anomaly import score_images
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError, UnusedOptionError
from ...models.patch_bank import PatchBankForAnomalyDetection
from ...models.patch_bank_config import BANK_SIZE, NUM_NEIGHBORS, PatchBankConfig
from ...plots.page import Report
from ..base.held_out import HeldOutPredictions
from ..base.inference import Model
from ..base.options import Option, is_on, is_step_argument
from ..base.training import InitialModel, Recipe, TaskDefaults, TaskResults, TaskTraining
from .coreset import Patches
from .fitting import BankFitter, position_scale
from .image_size import fit_image_size
from .report import report_training_images
from .threshold import Threshold, conformal_threshold, groups_needed

logger = logging.getLogger(__name__)

FALSE_ALARM_RATE = Option(
    name="false_alarm_rate",
    type=float,
    help="the fraction of new good images that may be flagged",
    default=0.02,
    minimum=0,
    maximum=1,
    excludes_minimum=True,
    excludes_maximum=True,
)

_DEPTH_FRACTION = 0.75  # the last blocks describe the object, and no longer its surface
_GROUPS_PER_NEIGHBOR = 8  # a look that an eighth of the parts have is then found in the bank often enough
_MIN_DISTANCE = 1e-4  # below this, good images are equal but for rounding


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What `fit` found, for the run's results and its report."""

    fitter: BankFitter
    bank: Patches
    position_weight: float
    threshold: Threshold
    scores: np.ndarray  # of each training image, as if it were new
    rate: float


class AnomalyTraining(TaskTraining):
    saves_speed_profile = False  # the ranges of good images would clip the activations that a defect causes
    _calibration: Calibration

    @classmethod
    def needs_one_process(cls, task_options: Mapping[str, Any]) -> bool:
        return True

    def check_request(self) -> None:
        request = self.request
        if request.is_resumed or world_size() > 1:
            raise InputError("the anomaly task takes no steps, so it neither resumes nor runs in several processes")
        for name, value in request.training_arguments.items():
            if is_on(value) and (is_step_argument(name) or name == "time_limit"):
                raise UnusedOptionError(name, "does not apply to the anomaly task, which takes no gradient steps")

    def load_pretrained(self, model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
        """Load the whole backbone and then cut it, so that its tokens pass through the norm that reads them next."""
        fields = dict(config_fields)
        layer = fields.pop("num_hidden_layers", None)
        fields.pop("image_size", None)  # the position table is resized once, when the data has decided the size
        model = super().load_pretrained(model_class, source, fields)
        depth = model.config.num_hidden_layers
        if layer is None:
            is_cut_already = read_config(source).get("model_type") == PatchBankConfig.model_type
            layer = depth if is_cut_already else round(_DEPTH_FRACTION * depth)
        if not 1 <= layer <= depth:
            raise InputError(f"num_hidden_layers={layer} must be from 1 to the backbone's {depth}")
        model.vit.truncate(layer)
        return model

    def adapt_to_data(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> VisionImageProcessor:
        wanted = self.request.config_fields.get("image_size")
        if wanted is None or isinstance(wanted, int):
            processor = fit_image_size(processor, splits["train"], model.config.patch_size, wanted)
        if processor.output_size is not None:
            model.vit.embeddings.set_image_size(list(processor.output_size))
        return processor

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        if not self.request.is_pretrained:
            logger.warning("A preset's weights are random, so it finds far fewer defects than a pretrained model does.")
        return TaskDefaults(None, {}, {FALSE_ALARM_RATE.name: FALSE_ALARM_RATE.default})

    @torch.no_grad()
    def fit(self, take_steps: Callable[[], None], initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> None:
        model = initial.model
        assert isinstance(model, PatchBankForAnomalyDetection)
        print_status(_describe_size(initial.processor))
        fitter = self._cache_tokens(model, initial.processor, splits["train"])
        if "num_neighbors" not in self.request.config_fields:
            num_groups = len(np.unique(fitter.groups))
            model.config.num_neighbors = min(NUM_NEIGHBORS, max(1, num_groups // _GROUPS_PER_NEIGHBOR))
        position_weight = fitter.choose_position_weight()
        bank_size = self.request.config_fields.get("bank_size", BANK_SIZE)
        bank = fitter.build_bank(bank_size, position_weight, seed=self.request.training_arguments.get("seed", 0))

        rate = recipe.task_options[FALSE_ALARM_RATE.name]
        distances = fitter.score_rows(bank, position_weight)
        threshold = conformal_threshold(distances[fitter.good_rows], fitter.groups, rate)
        threshold = threshold._replace(distance=max(threshold.distance, _MIN_DISTANCE))
        model.set_bank(bank.vectors, position_scale(position_weight), threshold.distance)
        self._calibration = Calibration(
            fitter=fitter,
            bank=bank,
            position_weight=position_weight,
            threshold=threshold,
            scores=distances / threshold.distance,
            rate=rate,
        )

    def _cache_tokens(
        self, model: PatchBankForAnomalyDetection, processor: VisionImageProcessor, train: Dataset
    ) -> BankFitter:
        good_rows = np.flatnonzero(~np.array(train[IS_ANOMALOUS][:]))
        if len(good_rows) < len(train):
            print_status(f"The {len(train) - len(good_rows):,} defects among the training images are only scored.")
        groups = group_numbers(train)[good_rows]
        if (groups == groups[0]).all():
            logger.warning(
                "All good images are in one group, as copies or by group_by, so each is scored against the others. "
                "Images of new parts may then give more false alarms than the rate that was asked for."
            )
            groups = np.arange(len(groups))
        rows = self.data_class(model.config, processor).rows(train)
        cache = self.request.open_token_cache(model.vit, processor, [model.config.num_hidden_layers])
        fitter = BankFitter(model, processor, cache, rows, good_rows, groups)
        cache.fill(rows, fitter.view.views_of, num_workers=self.request.num_workers)
        return fitter

    def finalize(
        self, model: Model, initial: InitialModel, splits: DatasetDict, recipe: Recipe, out_of_fold: Any
    ) -> TaskResults:
        calibration = self._calibration
        supported_rate = max(calibration.rate, calibration.threshold.lowest_rate)
        if supported_rate > calibration.rate:
            logger.warning(_describe_rate(calibration))
        values: dict[str, Any] = {
            "supported_false_alarm_rate": supported_rate,
            "position_weight": calibration.position_weight,
        }
        if "validation" not in splits:
            is_anomalous = np.array(splits["train"][IS_ANOMALOUS][:])
            values["validation"] = {
                "num_images": len(is_anomalous),
                **score_images(calibration.scores, is_anomalous),
                "num_anomalous": int(is_anomalous.sum()),
            }
        return TaskResults(values=values)

    @torch.no_grad()
    def report_on_data(
        self, initial: InitialModel, splits: DatasetDict, recipe: Recipe, out_of_fold: HeldOutPredictions | None
    ) -> Report:
        calibration = self._calibration

        def patch_scores(row: int) -> np.ndarray:
            distances = calibration.fitter.measure_row(row, calibration.bank, calibration.position_weight)
            return distances.numpy() / calibration.threshold.distance

        return report_training_images(splits["train"], calibration.scores, patch_scores, _describe_rate(calibration))


def _describe_size(processor: VisionImageProcessor) -> str:
    if processor.output_size is None:
        size = f"in its own shape, {processor.size['shortest_edge']} pixels on its short side"
    else:
        height, width = processor.output_size
        size = f"{height} pixels high and {width} wide"
    return f"The model sees each image whole, {size}. A larger --image_size finds smaller defects."


def _describe_rate(calibration: Calibration) -> str:
    groups = calibration.fitter.groups
    num_groups = len(np.unique(groups))
    evidence = f"{len(groups):,} good images"
    if num_groups < len(groups):
        evidence += f" in {num_groups:,} groups"
    rate = calibration.rate
    lowest_rate = calibration.threshold.lowest_rate
    if lowest_rate <= rate:
        return f"The threshold is set from {evidence}, for a false alarm rate of {100 * rate:.3g}%."
    return (
        f"{evidence} support a false alarm rate of {100 * lowest_rate:.3g}%, and not {100 * rate:.3g}%, which takes "
        f"{groups_needed(rate):,} unrelated ones. The threshold is the highest of their scores."
    )
