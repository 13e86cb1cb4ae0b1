"""A task is one file and one entry in the registry. This file is such a task."""

import sys
from dataclasses import dataclass

import pytest
import torch
from tiny import noise_image, save_image

from hf_vit_igpt import PatchViTForImageClassification, Predictor, tasks
from hf_vit_igpt.hub.model_card import pipeline_usage
from hf_vit_igpt.metrics.classification import Accuracy
from hf_vit_igpt.tasks.base.data import TaskData
from hf_vit_igpt.tasks.base.inference import TaskInference
from hf_vit_igpt.tasks.base.options import Option
from hf_vit_igpt.tasks.base.results import Result
from hf_vit_igpt.tasks.base.task import HIGHER, Task
from hf_vit_igpt.tasks.base.training import Duration, TaskDefaults, TaskResults, TaskTraining


class BrightnessData(TaskData):
    """Each image is labelled by its own pixels."""

    @classmethod
    def config_for(cls, data, label_map, overrides, start):
        return {"id2label": {0: "dim", 1: "lit"}}

    def collate(self, examples):
        batch = self.collate_inputs(examples)
        return {**batch, "labels": (batch["pixel_values"].mean((1, 2, 3)) > 0).long()}


class BrightnessTraining(TaskTraining):
    def choose_recipe(self, model, processor, splits):
        arguments = {"per_device_train_batch_size": 12, "learning_rate": 5e-3}
        return TaskDefaults(Duration(epochs=4, min_steps=1), arguments, {"lamps": 1})

    def finalize(self, model, initial, splits, recipe, out_of_fold):
        return TaskResults(values={"lamps": recipe.task_options["lamps"]})


@dataclass(eq=False)
class Brightness(Result):
    is_lit: bool

    def _record(self):
        return {"is_lit": self.is_lit}


class BrightnessInference(TaskInference):
    def metric(self):
        return Accuracy()

    def summarise(self, logits, batch):
        return logits, batch["labels"]

    def predict(self, model, images, **options):
        scores = torch.softmax(model(**self.inputs(model, images)).logits, 1)[:, 1]
        return [Brightness(score > options["min_light"]) for score in scores.tolist()]


BRIGHTNESS = Task(
    name="brightness",
    model_classes=(PatchViTForImageClassification,),
    default_model="vit-nano",
    metrics={"accuracy": HIGHER},
    data=BrightnessData,
    training=BrightnessTraining,
    inference=BrightnessInference,
    usage=pipeline_usage("image-classification", 'print(pipe("photo.jpg"))'),
    training_arguments=(),
    train_options=(Option(name="lamps", type=int, help="how many", minimum=1),),
    predict_options=(Option(name="min_light", type=float, help="to count as lit", default=0.5, minimum=0, maximum=1),),
)


@pytest.fixture(autouse=True)
def registered(monkeypatch, cli):
    """As if the registry's line named the task: every module that imported the tuple gets the longer one."""
    import hf_vit_igpt.cli.train  # noqa: F401

    registry = tasks.TASKS
    for name, module in list(sys.modules.items()):
        if name.startswith("hf_vit_igpt") and vars(module).get("TASKS") is registry:
            monkeypatch.setattr(module, "TASKS", (*registry, BRIGHTNESS))


def test_a_new_task_trains_scores_and_predicts_with_its_own_flags(cli, shades, tmp_path):
    small = ("--hidden_size", 16, "--num_hidden_layers", 1)
    trained = cli("train", "brightness", "--data", shades, "--output_dir", "run", "--lamps", 3, *small).result
    assert (trained["lamps"], trained["test"]["accuracy"]) == (3, 1)
    assert cli("evaluate", "run", "--data", shades).result["task"] == "brightness"

    photo = save_image(tmp_path / "photo.png", noise_image(low=170))
    assert [cli("predict", "run", photo, *flags).result["is_lit"] for flags in ((), ("--min_light", 1))] == [
        True,
        False,
    ]
    assert "must be from 0 to 1" in cli("predict", "run", photo, "--min_light", 2, fails=True).error
    assert [option.name for option in Predictor("run").describe().predict_options] == ["min_light"]
    command = (
        "train",
        "classification",
        "--model",
        "vit-nano",
        "--data",
        shades,
        "--output_dir",
        "other",
        "--lamps",
        3,
    )
    assert "lamps does not apply to the classification task" in cli(*command, fails=True).error
