"""`Trainer` for raw images: it finds the model's task, and applies the recipe in `VisionTrainingArguments`."""

import copy
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import EarlyStoppingCallback, EvalPrediction, Trainer, TrainingArguments

from ..data.augmentation import Augmentation
from ..data.columns import standardise
from ..data.rows import EpochSampler, ImageRows
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from .arguments import VisionTrainingArguments
from .class_weights import resolve_class_weights
from .ema import WeightAverage
from .optimizer import layered_groups
from .task import REFERENCES, Task, task_of


class _BatchScorer:
    """Feeds a task's metric from Trainer's `batch_eval_metrics` calls."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.reset()

    def reset(self) -> None:
        self.metric = self.task.metric()

    def __call__(self, batch: EvalPrediction, compute_result: bool) -> dict[str, float] | None:
        self.metric.add_batch(predictions=batch.predictions.tolist(), references=batch.label_ids.tolist())
        return self.metric.compute() if compute_result else None


def _holds_raw_images(dataset: Any, input_name: str) -> bool:
    return isinstance(dataset, Dataset) and not isinstance(dataset[0].get(input_name), list | Tensor)


class VisionTrainer(Trainer):
    """Takes the splits of `load_images` as they are, with the image processor as `processing_class`.

    Decoding, augmentation, batching and metrics then need no code. With a `data_collator` of your own, or data that
    holds model inputs already, batches are yours and the rest of the recipe still applies.
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(args, VisionTrainingArguments):
            args = VisionTrainingArguments.from_stock(args) if args else VisionTrainingArguments()
        super().__init__(model, copy.copy(args), data_collator, train_dataset, eval_dataset, processing_class, **kwargs)
        if not isinstance(self.model, VisionPreTrainedModel):
            raise TypeError(f"VisionTrainer trains this package's models, not {type(self.model).__name__}")
        self.task = self._find_task() if data_collator is None else None
        if self.task is not None:
            self._adopt(self.task)
        elif asked := [name for name, off in vars(Augmentation()).items() if getattr(self.args, name) != off]:
            raise ValueError(f"{asked[0]} needs raw images, an image processor as processing_class, and no collator")

        # The model smooths its own labels: Trainer's smoother knows nothing of mixed, masked or unlabelled targets.
        self.label_smoother = None
        self.loss_options: dict[str, Any] = {}
        if self.args.label_smoothing_factor:
            self.loss_options["smoothing"] = self.args.label_smoothing_factor
        if self.args.class_weights is not None:
            weights = resolve_class_weights(self.args.class_weights, self.model.config, self._class_frequencies)
            self.loss_options["class_weights"] = weights.to(self.args.device)
        self.weight_average = WeightAverage(self.args.ema_decay) if self.args.ema_decay else None
        if self.weight_average is not None:
            self.add_callback(self.weight_average)
        if self.args.early_stopping_patience is not None:
            self.add_callback(EarlyStoppingCallback(self.args.early_stopping_patience))
        self._apply_recipe(self.model)

    def _find_task(self) -> Task | None:
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        given = [dataset for dataset in (self.train_dataset, *evaluated) if dataset is not None]
        has_processor = isinstance(self.processing_class, VisionImageProcessor)
        if not (_holds_raw_images(given[0], self.model.main_input_name) if given else has_processor):
            return None
        task_class = task_of(type(self.model))
        if task_class is None:
            raise ValueError(f"{type(self.model).__name__} has no head to train; use a class that ends in its task")
        if not has_processor:
            raise ValueError("raw images need this package's image processor, passed as processing_class")
        return task_class(self.model.config, self.processing_class)

    def _adopt(self, task: Task) -> None:
        task.configure(self.args)
        self.data_collator = task.collate
        self.train_dataset: Any = self._as_rows(self.train_dataset)
        self.eval_dataset: Any = self._as_rows(self.eval_dataset)
        self.args.remove_unused_columns = False
        if self.compute_metrics is None:  # type: ignore[has-type]
            self.compute_metrics = _BatchScorer(task)
            self.args.batch_eval_metrics = True
        for callback in task.callbacks(self.args):
            self.add_callback(callback)

    def _as_rows(self, dataset: Any) -> Any:
        if isinstance(dataset, dict):
            return {name: self._as_rows(split) for name, split in dataset.items()}
        if self.task is None or not isinstance(dataset, Dataset):
            return dataset
        return self.task.rows(standardise({"only": dataset})["only"])

    def _class_frequencies(self) -> Tensor:
        if self.task is None or self.train_dataset is None:
            raise ValueError("balanced class_weights need a train_dataset of raw images; or give the weights")
        return self.task.class_frequencies(self.train_dataset)

    def _apply_recipe(self, model: Any) -> None:
        if self.args.freeze_backbone:
            model.base_model.requires_grad_(False)
        if self.args.patch_dropout is not None:
            if not hasattr(model.config, "patch_dropout"):
                raise ValueError(f"patch_dropout does not apply to {type(model).__name__}")
            model.config.patch_dropout = self.args.patch_dropout

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        self._apply_recipe(model)
        return model

    # Data

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> torch.utils.data.DataLoader:
        return super()._get_dataloader(self._as_rows(dataset), *args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> torch.utils.data.Sampler | None:
        rows = self.train_dataset if train_dataset is None else train_dataset
        if not isinstance(rows, ImageRows):
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return EpochSampler(rows, seed, shuffle=self.args.train_sampling_strategy != "sequential")

    # Optimisation

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        spared = self.model.no_decay_parameters()
        decayed = {parameter for name, parameter in self.model.named_parameters() if name not in spared}
        return [name for name, parameter in model.named_parameters() if parameter in decayed]

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer, args = super().create_optimizer(model), self.args
        if is_new and (args.layer_decay < 1 or args.head_learning_rate is not None):
            optimizer.param_groups[:] = layered_groups(
                self.model, optimizer.param_groups, args.layer_decay, args.learning_rate, args.head_learning_rate
            )
        return optimizer

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Evaluation reports the plain loss, which is comparable between recipes.
        options = self.loss_options if model.training else {}
        return super().compute_loss(model, {**inputs, **options}, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        loss = logs.get("loss", logs.get("train_loss", 0.0))
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss became {loss} by step {self.state.global_step}; lower learning_rate")
        super().log(logs, *args, **kwargs)

    # Evaluation and checkpoints, which hold the averaged weights where there are any

    def _averaged(self) -> Any:
        return nullcontext() if self.weight_average is None else self.weight_average.applied()

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> tuple:
        model_inputs = {name: value for name, value in inputs.items() if name != REFERENCES}
        loss, logits, labels = super().prediction_step(model, model_inputs, *args, **kwargs)
        if logits is None or not isinstance(self.compute_metrics, _BatchScorer):
            return loss, logits, labels
        return loss, *self.compute_metrics.task.summarise(logits, self._prepare_inputs(inputs))

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.compute_metrics, _BatchScorer):
            self.compute_metrics.reset()  # an interrupted evaluation leaves batches behind
        return super().evaluation_loop(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._averaged():
            return super().evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.weight_average is not None and self.args.should_save and not self.args.save_only_model:
            folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
            self.weight_average.save_training_weights(folder)
        with self._averaged():
            super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.weight_average is not None:
            self.weight_average.resume_from = Path(resume_from_checkpoint)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if strays := [*load_result.missing_keys, *load_result.unexpected_keys]:
            raise ValueError(f"the checkpoint is of another model: {len(strays)} tensors differ, such as {strays[0]}")
