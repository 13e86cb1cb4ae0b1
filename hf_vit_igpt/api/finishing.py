"""What a trained classifier gets before it is scored: its last head, a temperature, and a summary of what it saw."""

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from torch import Tensor

from ..data.groups import group_numbers
from ..metrics.calibration import fit_temperature
from ..metrics.familiarity import Familiarity
from ..tasks.task import Model, TaskData
from ..training.linear_head import Head, cross_fit, fit_head, sample_of
from .methods import HEAD
from .planning import Plan
from .study import features_of

_IMAGES_SUMMARISED, _IMAGES_PER_CLASS, _MAX_IMAGES = 256, 6, 4000
_LOOSE, _TIGHT = 0.3, 0.03  # inverse strengths of the last head
_CLEARLY_FEWER = 0.02  # mistakes, as wrong labels give the tighter head
_FLATTERY = 1.25  # folds are too easy by about this temperature, since the features were tuned on all of them


def num_summarised(plan: Plan) -> int:
    """How many training images are read once more."""
    total = len(plan.train) if isinstance(plan.train, Dataset) else 20 * _MAX_IMAGES
    enough = max(_IMAGES_SUMMARISED, _IMAGES_PER_CLASS * plan.model.config.num_labels, total // 20)
    return total if plan.refits_head else min(total, _MAX_IMAGES, enough)


def _summarised(plan: Plan, task_data: TaskData) -> Dataset:
    if isinstance(train := plan.train, IterableDataset):
        return Dataset.from_list(list(task_data.rows(train).rows.shuffle(0).take(num_summarised(plan))), train.features)
    return train.select(sample_of(len(train), num_summarised(plan)))


def _refit(model: Model, vectors: Tensor, labels: Tensor, groups: np.ndarray, weights: Tensor | None) -> float:
    """A few dozen steps leave the head far from its best for the new features. Returns its likely temperature."""
    blank = Head(torch.zeros(model.config.num_labels, vectors.shape[1]), torch.zeros(model.config.num_labels))
    loose, tight = (cross_fit(vectors, labels, groups, blank, each) for each in (_LOOSE, _TIGHT))
    fit = tight if tight.error(labels) < loose.error(labels) - _CLEARLY_FEWER else loose
    model.classifier.load_state_dict(fit_head(vectors, labels, blank, fit.inverse_strength, weights)._asdict())
    return _FLATTERY * fit_temperature(fit.logits, labels[fit.rows], fit.groups)


def finish_classifier(plan: Plan, model: Model, task_data: TaskData, temperature: float | None) -> float:
    """Returns the temperature. It is divided into the head, so that every way of running the model agrees."""
    if plan.method == HEAD and (study := plan.study) and (fit := study.head_fit) and study.trained is not None:
        vectors, labels, _ = study.features
        seen, groups, unseen = vectors[fit.rows], fit.groups, vectors[~study.trained]
        # A saved head has seen these images, so only a new one can be judged by them.
        temperature = 1.0 if study.start.weight.any() else fit_temperature(fit.logits, labels[fit.rows], groups)
    else:
        images = _summarised(plan, task_data)
        (seen, labels, _), groups = features_of(model, task_data, images, plan.num_workers), group_numbers(images)
        expected = _refit(model, seen, labels, groups, plan.class_weights) if plan.refits_head else 1.0
        unseen, temperature = seen[:0], temperature or expected
        if validation := plan.held_out.get("validation"):
            validation = validation.select(sample_of(len(validation), _MAX_IMAGES // 2))
            unseen, labels, logits = features_of(model, task_data, validation, plan.num_workers)
            temperature = fit_temperature(logits, labels, group_numbers(validation), expected)
    model.config.familiarity = Familiarity.fit(seen, groups, unseen).to_dict()
    if plan.method is None:
        return 1.0
    with torch.no_grad():
        for parameter in model.classifier.parameters():
            parameter.data = parameter / temperature
    return temperature
