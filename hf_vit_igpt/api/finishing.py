"""What a trained classifier gets before it is scored: a temperature, and a summary of what it has seen."""

import torch
from datasets import Dataset, IterableDataset

from ..data.groups import group_numbers
from ..metrics.calibration import fit_temperature
from ..metrics.familiarity import Familiarity
from ..tasks.task import Learning, Model
from .methods import HEAD
from .planning import Plan
from .study import Features, features_of, sample_of

_IMAGES_SUMMARISED, _IMAGES_PER_CLASS, _MOST_IMAGES = 128, 6, 4000


def num_summarised(num_classes: int, num_images: int) -> int:
    return min(num_images, _MOST_IMAGES, max(_IMAGES_SUMMARISED, _IMAGES_PER_CLASS * num_classes, num_images // 20))


def _training_features(plan: Plan, model: Model, learning: Learning) -> Features:
    if isinstance(train := plan.train, IterableDataset):
        rows = list(learning.rows(train).rows.shuffle(0).take(num_summarised(model.config.num_labels, _MOST_IMAGES)))
        train = Dataset.from_list(rows, train.features)
    return features_of(
        model, learning, train.select(sample_of(train, num_summarised(model.config.num_labels, len(train))))
    )


def finish_classifier(plan: Plan, model: Model, learning: Learning, temperature: float | None) -> float:
    """Returns the temperature. It is divided into the head, so that every way of running the model agrees."""
    if plan.method == HEAD and (study := plan.study) and (fit := study.head_fit) and study.trained is not None:
        trained, (vectors, labels, _) = torch.from_numpy(study.trained), study.features
        seen, unseen = vectors[trained][: _MOST_IMAGES * 5], vectors[~trained]
        # A saved head has seen these images, so only a new one can be judged by them.
        temperature = 1.0 if study.start.weight.any() else fit_temperature(fit.logits, labels[fit.rows], fit.groups)
    else:
        seen = _training_features(plan, model, learning).vectors
        unseen = seen[:0]
        if validation := plan.held_out.get("validation"):
            validation = validation.select(sample_of(validation, _MOST_IMAGES // 2))
            unseen, labels, logits = features_of(model, learning, validation)
            temperature = fit_temperature(logits, labels, group_numbers(validation))
    model.config.familiarity = Familiarity.fit(seen, unseen).to_dict()
    if plan.method is None or temperature is None:
        return 1.0
    with torch.no_grad():
        for parameter in model.classifier.parameters():
            parameter.data = parameter / temperature
    return temperature
