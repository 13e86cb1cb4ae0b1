"""`Trainer` for raw images: it finds the model's task, and applies the recipe in `VisionTrainingArguments`."""

import copy
import math
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import EarlyStoppingCallback, ProgressCallback, TrainingArguments

from ..data.augmentation import Augmentation
from ..metrics.base import LocalMetric
from ..models.base_model import VisionPreTrainedModel
from ..models.losses import IGNORED
from .arguments import VisionTrainingArguments
from .batches import LOSS_SCALE
from .callbacks import SaveOnSignal, StepSeeds
from .checkpoints import CheckpointsMixin, newest_whole_checkpoint
from .class_weights import resolve_class_weights
from .ema import WeightAverage
from .feeding import FeedingMixin
from .lora import unwrapped, with_lora
from .optimizer import layered_groups
from .processes import agree, check_launch
from .sharing import SharingMixin, split_scores
from .task import REFERENCES, task_of


class VisionTrainer(SharingMixin, CheckpointsMixin, FeedingMixin):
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
        check_launch(args)
        self.args = copy.copy(args)
        model = None if model is None else self._with_recipe(model)
        super().__init__(model, self.args, data_collator, train_dataset, eval_dataset, processing_class, **kwargs)
        if self.is_fsdp_enabled and (args.ema_decay or args.lora_rank or args.num_preview_images):
            raise ValueError("ema_decay, lora_rank and num_preview_images need whole weights, which FSDP splits up")
        if args.world_size > 1:
            num_images = len(train_dataset) if isinstance(train_dataset, Sized) else None
            agree(processing_class, data_seed=self._data_seed, num_training_images=num_images)
        self.task = self._find_task() if data_collator is None else None
        if self.task is not None:
            self._adopt(self.task)
        elif asked := [name for name, off in vars(Augmentation()).items() if getattr(args, name) != off]:
            raise ValueError(f"{asked[0]} needs raw images, an image processor as processing_class, and no collator")

        # The model smooths its own labels: Trainer's smoother knows nothing of mixed, masked or unlabelled targets.
        self.label_smoother = None
        self.loss_options: dict[str, Any] = {}
        if args.label_smoothing_factor:
            self.loss_options["smoothing"] = args.label_smoothing_factor
        if args.class_weights is not None:
            weights = resolve_class_weights(args.class_weights, self.model.config, self._class_frequencies)
            self.loss_options["class_weights"] = weights.to(args.device)
        self.weight_average = WeightAverage(args.ema_decay) if args.ema_decay else None
        if self.weight_average is not None:
            self.add_callback(self.weight_average)
        if args.early_stopping_patience is not None:
            self.add_callback(EarlyStoppingCallback(args.early_stopping_patience))
        self._signals = SaveOnSignal(self.accelerator)
        self.add_callback(self._signals)
        self.add_callback(StepSeeds())
        self.scores_since_training: dict[str, dict[str, Any]] = {}
        self._metric: LocalMetric | None = None
        self._keeps_logits = False

    def _with_recipe(self, model: Any) -> Any:
        args, network = self.args, unwrapped(model)
        if not isinstance(network, VisionPreTrainedModel):
            raise TypeError(f"VisionTrainer trains this package's models, not {type(network).__name__}")
        if network.skips_parameters:
            args.ddp_find_unused_parameters = True
        if args.freeze_backbone:
            network.freeze_backbone()
        if args.patch_dropout is not None:
            if not hasattr(network.config, "patch_dropout"):
                raise ValueError(f"patch_dropout does not apply to {type(network).__name__}")
            network.config.patch_dropout = args.patch_dropout
        if args.lora_rank is None:
            return model
        if (task := task_of(type(network))) and "lora_rank" in task.unsupported:
            raise ValueError(f"lora_rank does not apply to the {task.name} task")
        torch.manual_seed(args.seed)
        return with_lora(model, args.lora_rank, args.lora_alpha)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._with_recipe(super().call_model_init(trial))

    # Optimisation

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.scores_since_training = {}
        if resume_from_checkpoint is True:  # Trainer would take the newest, whole or not
            resume_from_checkpoint = newest_whole_checkpoint(Path(self.args.output_dir))
            if resume_from_checkpoint is None:
                raise FileNotFoundError(f"there is no checkpoint to resume in {self.args.output_dir}")
        try:
            with self._signals.listening():
                return super().train(resume_from_checkpoint and str(resume_from_checkpoint), *args, **kwargs)
        finally:  # after a failure, an open bar would be drawn over the error message
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                    callback.training_bar.close()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last checkpoint, a run that had finished or stopped early would take one step more.
        patience = self.args.early_stopping_patience
        stoppers = [each for each in self.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        ran_out = patience is not None and any(each.early_stopping_patience_counter >= patience for each in stoppers)
        if self.state.global_step >= self.state.max_steps or (ran_out and self.state.global_step):
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        spared = self.network.no_decay_parameters()
        decayed = {parameter for name, parameter in self.network.named_parameters() if name not in spared}
        return [name for name, parameter in model.named_parameters() if parameter in decayed]

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer, args = super().create_optimizer(model), self.args
        if is_new and (args.layer_decay < 1 or {args.head_learning_rate, args.backbone_learning_rate} != {None}):
            optimizer.param_groups[:] = layered_groups(self.network, optimizer.param_groups, args)
        return optimizer

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Evaluation reports the plain loss, which is comparable between recipes.
        inputs = {**inputs, **(self.loss_options if model.training else {})}
        if self.task is not None:
            inputs |= self.task.step_inputs(self.state.global_step)
        scale = inputs.pop(LOSS_SCALE, None)
        result = super().compute_loss(model, inputs, *args, **kwargs)
        return result if scale is None else result * scale

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        loss = logs.get("loss", logs.get("train_loss", 0.0))
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss became {loss} by step {self.state.global_step}; lower learning_rate")
        super().log(logs, *args, **kwargs)

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> tuple:
        if self.task is not None and REFERENCES in inputs and "labels" not in inputs:
            with torch.no_grad():
                summary = self.task.assess(self.network, self._prepare_inputs(inputs))
            self._record(summary)
            return (None, *summary) if self._keeps_logits or self.compute_metrics else (None, None, None)
        model_inputs = {name: value for name, value in inputs.items() if name != REFERENCES}
        loss, logits, labels = super().prediction_step(model, model_inputs, *args, **kwargs)
        if self.task is None or self._metric is None or labels is None:
            return loss, logits, labels
        self._record(self.task.summarise(logits, self._prepare_inputs(inputs)))
        return (loss, logits, labels) if self._keeps_logits else (loss, None, None)

    def _record(self, summary: tuple[torch.Tensor, torch.Tensor]) -> None:
        if self._metric is not None:
            # Gathering drops the images that were repeated to give every process a whole batch.
            predictions, references = self.gather_function(self.accelerator.pad_across_processes(summary, 1, IGNORED))
            self._metric.add_batch(predictions=predictions.tolist(), references=references.tolist())

    def evaluation_loop(self, dataloader: Any, description: str, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._metric, self._keeps_logits = None, description == "Prediction"
        if self.task is not None and self.compute_metrics is None and self.task.can_score(dataloader.dataset.source):
            self._metric = None if self.args.prediction_loss_only else self.task.metric()
            kwargs["prediction_loss_only"] = None
        with self._averaged():
            output = super().evaluation_loop(dataloader, description, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._metric is not None:
            output.metrics.update(
                {f"{metric_key_prefix}_{name}": value for name, value in self._metric.compute().items()}
            )
        if not (self.is_in_train or self._keeps_logits) and (scores := split_scores(output.metrics, metric_key_prefix)):
            is_validation = dataloader.dataset is self.eval_dataset
            split = "validation" if is_validation else metric_key_prefix
            self.scores_since_training[split] = {"num_images": output.num_samples, **scores}
        return output
