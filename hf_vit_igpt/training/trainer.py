"""`Trainer` for raw images: it feeds and scores the model's task, and applies `VisionTrainingArguments`."""

import copy
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from transformers import EarlyStoppingCallback, ProgressCallback, TrainingArguments

from ..data.augmentation import Augmentation
from ..data.workers import plain_errors
from ..models.backbone import BackboneMixin
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError, NotFoundError
from ..models.losses import IGNORED
from ..models.vit_classification import PatchViTForImageClassification
from ..outputs.ownership import latest_complete_checkpoint
from ..tasks import get_task, task_of
from ..tasks.task import REFERENCES
from .arguments import VisionTrainingArguments
from .batches import LOSS_SCALE, StreamLoader
from .callbacks import SaveOnSignal, StepSeeds, StopOnDivergence
from .checkpoints import CheckpointsMixin
from .class_weights import resolve_class_weights
from .clock import TICKS, Clock, on_time
from .ema import EMACallback
from .feeding import FeedingMixin
from .lora import unwrapped, with_lora
from .optimizer import MuonAndAdamW, block_matrices, layered_groups
from .processes import agree, check_launch, keep_to_one_gpu
from .scoring import Scorer, Summary
from .sharing import SharingMixin, split_scores


class VisionTrainer(SharingMixin, CheckpointsMixin, FeedingMixin):
    """Takes the splits of `load_images` as they are, with the image processor as `processing_class`.

    Decoding, augmentation, batching and metrics then need no code. With a `data_collator` of your own, or data that
    holds model inputs already, batches are yours and the rest of the recipe still applies.

    `task` is a name such as `"classification"`. Without it, the task is the one that the model records or, failing
    that, the first that serves its class.
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        task: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(args, VisionTrainingArguments):
            args = VisionTrainingArguments.from_stock(args) if args else VisionTrainingArguments()
        check_launch(args)
        self.args = copy.copy(args)
        keep_to_one_gpu(self.args)
        self.task = None if task is None else get_task(task)
        model = None if model is None else self._with_recipe(model)
        super().__init__(model, self.args, data_collator, train_dataset, eval_dataset, processing_class, **kwargs)
        if self.is_fsdp_enabled and (args.ema_decay or args.lora_rank or args.num_preview_images or args.muon):
            raise InputError(
                "ema_decay, lora_rank, muon and num_preview_images need whole weights, which FSDP splits up"
            )
        if args.world_size > 1:
            num_images = len(train_dataset) if isinstance(train_dataset, Sized) else None
            agree(processing_class, data_seed=self._data_seed, num_training_images=num_images)
        if data_collator is None and self._takes_raw_images():
            self._adopt(self.task)
        elif asked := [name for name, off in vars(Augmentation()).items() if getattr(args, name) != off]:
            raise InputError(f"{asked[0]} needs raw images, an image processor as processing_class, and no collator")

        # The model smooths its own labels: Trainer's smoother knows nothing of mixed, masked or unlabelled targets.
        self.label_smoother = None
        self.loss_options: dict[str, Any] = {}
        if args.label_smoothing_factor:
            self.loss_options["smoothing"] = args.label_smoothing_factor
        if args.class_weights is not None:
            weights = resolve_class_weights(args.class_weights, self.model.config, self._class_frequencies)
            self.loss_options["class_weights"] = weights.to(args.device)
        self.ema = EMACallback(args.ema_decay) if args.ema_decay else None
        if self.ema is not None:
            self.add_callback(self.ema)
        if args.early_stopping_patience is not None:
            self.add_callback(EarlyStoppingCallback(args.early_stopping_patience))
        self._signals = SaveOnSignal(self.accelerator)
        self.add_callback(self._signals)
        self.add_callback(StepSeeds())
        self._clock = None if args.time_limit is None else Clock(args.time_limit, self.accelerator)
        if self._clock is not None:
            self.callback_handler.callbacks.insert(1, self._clock)  # the others must see what it decides
        self.add_callback(StopOnDivergence(self.task_data is not None and self.compute_loss_func is None))
        self.scores_since_training: dict[str, dict[str, Any]] = {}
        self._scorer: Scorer | None = None
        self._keeps_logits = False

    def _with_recipe(self, model: Any) -> Any:
        args, network = self.args, unwrapped(model)
        if not isinstance(network, VisionPreTrainedModel):
            raise TypeError(f"VisionTrainer trains this package's models, not {type(network).__name__}")
        self.task = self.task or task_of(network)
        if self.task is not None:
            if not isinstance(network, self.task.model_classes):
                raise InputError(f"{type(network).__name__} does not fit the {self.task.name} task")
            network.config.task = self.task.name
        if network.skips_parameters:
            args.ddp_find_unused_parameters = True
        if args.freeze_backbone:
            network.freeze_backbone()
        if args.frozen_blocks:
            if not isinstance(network.base_model, BackboneMixin) or args.frozen_blocks > len(network.base_model.blocks):
                raise InputError(f"frozen_blocks={args.frozen_blocks} needs a ViT or an iGPT with that many blocks")
            for part in network.depth_groups()[: 1 + args.frozen_blocks]:
                part.requires_grad_(False)
        if args.patch_dropout is not None:
            if not hasattr(network.config, "patch_dropout"):
                raise InputError(f"patch_dropout does not apply to {type(network).__name__}")
            network.config.patch_dropout = args.patch_dropout
        if args.progressive_resizing < 1 and not isinstance(network, PatchViTForImageClassification):
            raise InputError(f"progressive_resizing does not apply to {type(network).__name__}")
        if args.lora_rank is None:
            return model
        if self.task is not None:
            self.task.check_options(["lora_rank"], self.task.training_options)
        torch.manual_seed(args.seed)
        return with_lora(model, args.lora_rank, args.lora_alpha)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._with_recipe(super().call_model_init(trial))

    # Optimisation

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.scores_since_training = {}
        if resume_from_checkpoint is True:  # Trainer would take the newest, whole or not
            resume_from_checkpoint = latest_complete_checkpoint(Path(self.args.output_dir))
            if resume_from_checkpoint is None:
                raise NotFoundError(f"there is no checkpoint to resume in {self.args.output_dir}")
        self._trained_on = self.network.config.familiarity = None  # the features are about to change
        self.network.config.needs_split_record = False
        if resume_from_checkpoint:
            self._prepare_to_resume(Path(resume_from_checkpoint))
        try:
            with self._signals.listening(), self._own_rotation(), plain_errors():
                return super().train(resume_from_checkpoint and str(resume_from_checkpoint), *args, **kwargs)
        finally:  # after a failure, an open bar would cover the error message
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                    callback.training_bar.close()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last checkpoint, a run that had finished or stopped early would take one step more.
        patience = self.args.early_stopping_patience
        stoppers = [each for each in self.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        ran_out = patience is not None and any(each.early_stopping_patience_counter >= patience for each in stoppers)
        if self._progress >= 1 or (ran_out and self.state.global_step):
            self.control.should_training_stop = True
            return
        if isinstance(loader := kwargs["train_dataloader"], StreamLoader) and not self.args.ignore_data_skip:
            loader.batches.num_skipped = kwargs["steps_trained_in_current_epoch"]
        super()._run_epoch(*args, **kwargs)

    @property
    def _progress(self) -> float:
        return self._clock.progress if self._clock else self.state.global_step / max(1, self.state.max_steps)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._clock is None or self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, optimizer)
        scheduler, clock = super().create_scheduler(TICKS, optimizer), self._clock
        if isinstance(scheduler, LambdaLR):
            scheduler.lr_lambdas = [on_time(factor, clock) for factor in scheduler.lr_lambdas]
        return scheduler

    def _resized(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Small for the first half of the run, and whole for the last tenth."""
        first, patch = self.args.progressive_resizing, self.network.config.patch_size
        scale = first + (1 - first) * min(1, max(0, self._progress - 0.5) / 0.4)
        size = [max(1, round(side * scale / patch)) * patch for side in pixel_values.shape[-2:]]
        return F.interpolate(pixel_values, size, mode="bicubic", antialias=True) if scale < 1 else pixel_values

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        spared = self.network.no_decay_parameters()
        decayed = {parameter for name, parameter in self.network.named_parameters() if name not in spared}
        return [name for name, parameter in model.named_parameters() if parameter in decayed]

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None  # type: ignore[has-type]
        optimizer, args = super().create_optimizer(model), self.args
        if is_new and (args.layer_decay < 1 or {args.head_learning_rate, args.backbone_learning_rate} != {None}):
            optimizer.param_groups[:] = layered_groups(self.network, optimizer.param_groups, args)
        if is_new and args.muon and (matrices := block_matrices(self.network)):
            optimizer = self.optimizer = MuonAndAdamW(optimizer, matrices)
        return optimizer

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Evaluation reports the plain loss, which is comparable between recipes.
        inputs = {**inputs, **(self.loss_options if model.training else {})}
        if self.task_data is not None:
            inputs |= self.task_data.step_inputs(self.state.global_step)
        if model.training and self.args.progressive_resizing < 1:
            inputs["pixel_values"] = self._resized(inputs["pixel_values"])
        scale = inputs.pop(LOSS_SCALE, None)
        result = super().compute_loss(model, inputs, *args, **kwargs)
        return result if scale is None else result * scale

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> tuple:
        if self.inference is not None and REFERENCES in inputs and "labels" not in inputs:  # so there is no loss
            summary = (self._scorer or Scorer(self.inference)).add(self.network, self._prepare_inputs(inputs))
            return (None, *summary) if self._keeps_logits or self.compute_metrics else (None, None, None)
        model_inputs = {name: value for name, value in inputs.items() if name != REFERENCES}
        loss, logits, labels = super().prediction_step(model, model_inputs, *args, **kwargs)
        if self._scorer is None or labels is None:
            return loss, logits, labels
        self._scorer.add(self.network, self._prepare_inputs(inputs), logits)
        return (loss, logits, labels) if self._keeps_logits else (loss, None, None)

    def _gathered(self, summary: Summary) -> Summary:
        """Without the images that were repeated to give every process a whole batch."""
        return self.gather_function(self.accelerator.pad_across_processes(summary, 1, IGNORED))

    def evaluation_loop(self, dataloader: Any, description: str, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._scorer, self._keeps_logits = None, description == "Prediction"
        if (
            self.task_data
            and self.inference
            and not self.compute_metrics
            and self.task_data.can_score(dataloader.dataset.source)
        ):
            self._scorer = None if self.args.prediction_loss_only else Scorer(self.inference, self._gathered)
            kwargs["prediction_loss_only"] = None
        with self._averaged():
            output = super().evaluation_loop(dataloader, description, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._scorer is not None:
            scores = self._scorer.compute()
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in scores.items()})
        if not (self.is_in_train or self._keeps_logits) and (scores := split_scores(output.metrics, metric_key_prefix)):
            is_validation = dataloader.dataset is self.eval_dataset
            split = "validation" if is_validation else metric_key_prefix
            self.scores_since_training[split] = {"num_images": output.num_samples, **scores}
        return output
