"""`Trainer` for raw images: it feeds and scores the model's task, and applies `VisionTrainingArguments`."""

import copy
from collections.abc import Iterator, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, ProgressCallback, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, has_length

from ..data.workers import unwrap_worker_errors
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError, as_input_error
from ..models.ipt import IPTForImageRestoration
from ..models.transgan import TransGANModel
from ..outputs.locking import lock_folder
from ..outputs.migrations import migrate_trainer_state
from ..tasks import get_task, task_of
from ..tasks.base.class_weights import resolve_class_weights
from ..tasks.base.data import Batch
from .arguments import VisionTrainingArguments
from .batches import LOSS_SCALE, StreamLoader
from .cached_tokens import CachedTokensMixin
from .callbacks import SaveOnSignal, SavePreviews, SeedEachStep, StopOnDivergence
from .clock import SCHEDULE_LENGTH, TimeLimitCallback
from .ema import EMACallback
from .evaluating import EvaluationMixin
from .lora import unwrap_lora
from .model_setup import set_up_model
from .optimizer import MuonAndAdamW, block_matrices, split_by_learning_rate
from .overrides import override_attributes
from .processes import check_launch, check_processes_agree, limit_to_one_gpu, sync_processor
from .search import SearchMixin
from .sharing import SharingMixin
from .step_count import check_takes_steps, count_batches

# Progressive resizing grows the images between these two fractions of the run.
_RESIZING_STARTS, _RESIZING_ENDS = 0.5, 0.9


class VisionTrainer(SharingMixin, EvaluationMixin, SearchMixin, CachedTokensMixin):
    """Takes the splits of `load_images` as they are, with the image processor as `processing_class`.

    Decoding, augmentation, batching and metrics then need no code. With a `data_collator` of your own, or data that
    holds model inputs already, batches are yours and the rest of the recipe still applies.

    `task` is a name such as `"classification"`. Without it, the task is the one that the model records or, failing
    that, the first that serves its class.
    """

    args: VisionTrainingArguments
    optimizer: torch.optim.Optimizer | None
    lr_scheduler: LRScheduler | None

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
        self.args = copy.copy(args)  # the caller's stay as they are
        limit_to_one_gpu(self.args)
        num_images = len(train_dataset) if isinstance(train_dataset, Sized) else None
        if train_dataset is not None:  # before Trainer creates the output folder and the Hub repository
            check_takes_steps(self.args, None if num_images is None else count_batches(self.args, num_images))
        self.task = None if task is None else get_task(task)
        if model is not None:
            model = self._set_up_model(model)
        super().__init__(model, self.args, data_collator, train_dataset, eval_dataset, processing_class, **kwargs)

        if args.world_size > 1:
            check_processes_agree(data_seed=self._data_seed, num_training_images=num_images)
            if processing_class is not None:
                sync_processor(processing_class)
        self.scores_since_training = {}
        self._makes_batches = data_collator is None and self._has_raw_images()
        self._recipe_callbacks: list[TrainerCallback] = []
        self._apply_recipe()

    # Setting up

    def _set_up_model(self, model: nn.Module) -> nn.Module:
        network = unwrap_lora(model)
        if not isinstance(network, VisionPreTrainedModel):
            raise TypeError(f"VisionTrainer trains this package's models, not {type(network).__name__}")
        self.task = self.task or task_of(network)
        if network.skips_parameters:
            self.args.ddp_find_unused_parameters = True
        return set_up_model(model, self.args, self.task)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._set_up_model(super().call_model_init(trial))

    def _apply_recipe(self) -> None:
        """Build all that depends on the model and the arguments. It runs again for each model from `model_init`."""
        if self.is_fsdp_enabled:
            self._check_fits_fsdp()
        if self._makes_batches:
            self._set_up_task()
        else:
            self._check_no_augmentation()
        self._set_up_loss()
        self._set_up_callbacks()

    def _check_fits_fsdp(self) -> None:
        for name in ("ema_decay", "lora_rank", "muon", "num_preview_images"):
            if getattr(self.args, name):
                raise InputError(f"{name} needs whole weights, which FSDP splits up")
        # FSDP cannot shard IPT's dict of heads, and the GAN's gradient penalty needs a second backward pass.
        if isinstance(self.network, IPTForImageRestoration | TransGANModel):
            raise InputError(f"{type(self.network).__name__} does not train under FSDP; launch it without")

    def _set_up_loss(self) -> None:
        # The model smooths its own labels: Trainer's smoother knows nothing of mixed, masked or unlabelled targets.
        self.label_smoother = None
        self.loss_options: dict[str, float | Tensor] = {}
        if self.args.label_smoothing_factor:
            self.loss_options["smoothing"] = self.args.label_smoothing_factor
        if self.args.class_weights is not None:
            weights = resolve_class_weights(self.args.class_weights, self.model.config, self._class_frequencies)
            self.loss_options["class_weights"] = weights.to(self.args.device)

    def _set_up_callbacks(self) -> None:
        args = self.args
        self.ema = EMACallback(args.ema_decay) if args.ema_decay else None
        self._clock = TimeLimitCallback() if args.time_limit else None
        self._signals = SaveOnSignal()

        callbacks: list[TrainerCallback] = []
        if args.num_preview_images and self.inference is not None:
            callbacks.append(SavePreviews(self.inference))
        if self.ema is not None:
            callbacks.append(self.ema)
        if args.early_stopping_patience is not None:
            callbacks.append(EarlyStoppingCallback(args.early_stopping_patience))
        is_task_loss = self._makes_batches and self.compute_loss_func is None
        callbacks += [self._signals, SeedEachStep(), StopOnDivergence(is_task_loss)]

        active = [each for each in self.callback_handler.callbacks if each not in self._recipe_callbacks]
        active += callbacks
        if self._clock is not None:
            active.insert(1, self._clock)  # right after Trainer's own flow, so that the others see what it decides
            callbacks.append(self._clock)
        self.callback_handler.callbacks = active
        self._recipe_callbacks = callbacks

    def _start_from_new_model(self, trial: Any) -> None:
        """Call `model_init`, as Trainer does before each run, but only after a trial has set its arguments."""
        self._hp_search_setup(trial)
        self.args.check_values()
        set_seed(self.args.seed)
        self.model: Any = self.call_model_init(trial)
        if self.place_model_on_device:
            self.model.to(self.args.device)
        self.model_wrapped = self.model
        self.optimizer = None
        self.lr_scheduler = None
        self._apply_recipe()

    # The training loop

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if self.model_init is not None:
            self._start_from_new_model(trial)
        self.scores_since_training = {}
        self.network.remove_fitted_parts()  # the features are about to change
        self._split_record = None
        with ExitStack() as stack:
            stack.enter_context(lock_folder(Path(self.args.output_dir)))
            checkpoint = None
            if resume_from_checkpoint:
                checkpoint = str(self._prepare_to_resume(resume_from_checkpoint, stack))
            self.split_record.attach_to(self.network)

            stack.enter_context(self._use_token_cache())
            stack.callback(self._close_progress_bar)  # after a failure, an open bar would cover the error message
            stack.enter_context(self._signals.listening())
            stack.enter_context(self._manage_checkpoints(Path(self._get_output_dir(trial))))
            stack.enter_context(unwrap_worker_errors())
            stack.enter_context(override_attributes(self, model_init=None))  # it has been called above
            return super().train(checkpoint, trial, *args, **kwargs)

    def _close_progress_bar(self) -> None:
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.close()

    def _load_callback_state(self) -> None:
        """Restore the time limit's progress in place.

        Trainer restores callbacks only on request, and then as new objects, which the scheduler would not follow.
        """
        saved_states = self.state.stateful_callbacks
        migrate_trainer_state(saved_states, self.state.log_history)
        clock_state = saved_states.pop(TimeLimitCallback.__name__, None)
        if self._clock is not None:
            self._clock.progress = TimeLimitCallback.from_state(clock_state).progress if clock_state else 0.0
        super()._load_callback_state()
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):  # Trainer cannot save a callback that the checkpoint lacked
                saved_states.setdefault(type(callback).__name__, callback.state())

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> tuple:
        # A trial or the user may have changed the arguments or the data since `__init__` checked them.
        check_takes_steps(args, len(dataloader) if has_length(dataloader) else None)
        return super().set_initial_training_values(args, dataloader)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last checkpoint, a run that had finished or stopped early would take one step more.
        if self._progress >= 1 or self._has_stopped_early():
            self.control.should_training_stop = True
            return
        loader = kwargs["train_dataloader"]
        if isinstance(loader, StreamLoader) and not self.args.ignore_data_skip:
            loader.batches.num_skipped = kwargs["steps_trained_in_current_epoch"]
        super()._run_epoch(*args, **kwargs)

    def _has_stopped_early(self) -> bool:
        patience = self.args.early_stopping_patience
        if patience is None or self.state.global_step == 0:
            return False
        stoppers = [each for each in self.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        return any(stopper.early_stopping_patience_counter >= patience for stopper in stoppers)

    @property
    def _progress(self) -> float:
        """The fraction of the run that is done."""
        if self._clock is not None:
            return self._clock.progress
        return self.state.global_step / max(1, self.state.max_steps)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple:
        batches, num_items_in_batch = super().get_batch_samples(epoch_iterator, num_batches, device)
        if len(batches) * self.args.world_size > 1 and "labels" in batches[0]:
            batches = self._share_pixel_count(batches, device)
        return batches, num_items_in_batch

    def _share_pixel_count(self, batches: list[Batch], device: torch.device) -> list[Batch]:
        """Make a loss that averages over pixels one mean over the step, whatever its batches and processes."""
        total = torch.zeros((), device=device)
        for batch in batches:
            counts = self.network.count_loss_pixels(batch)
            if counts is None:
                return batches
            if batch.get(LOSS_SCALE, 1) > 0:  # or else the batch is only padding
                total += counts.sum().to(device)
        total = self.accelerator.reduce(total, "sum").clamp(min=1)
        mean_count = total / (len(batches) * self.args.world_size)
        # `compute_loss` multiplies by the scale, which is meant for means over images, so it cancels here.
        scales = [float(batch.get(LOSS_SCALE, 1)) or 1.0 for batch in batches]
        return [{**batch, "loss_denominator": mean_count * scale} for batch, scale in zip(batches, scales, strict=True)]

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(inputs)
        if model.training:  # evaluation reports the plain loss, which is comparable between recipes
            inputs |= self.loss_options
            if self.args.token_fraction < 1:
                inputs["token_fraction"] = self.args.token_fraction
            if self.args.progressive_resizing < 1:
                inputs["pixel_values"] = self._resize_progressively(inputs["pixel_values"])
        elif "labels" in inputs:
            counts = self.network.count_loss_pixels(inputs)
            if counts is not None:  # average each image first, so that `eval_loss` does not depend on the batch size
                inputs["loss_denominator"] = (counts * counts.count_nonzero()).clamp(min=1)
        if self.task_data is not None:
            inputs |= self.task_data.step_inputs(self.state.global_step)
        scale = inputs.pop(LOSS_SCALE, None)
        result = super().compute_loss(model, inputs, *args, **kwargs)
        return result if scale is None else result * scale

    def _resize_progressively(self, pixel_values: Tensor) -> Tensor:
        growth = max(0, self._progress - _RESIZING_STARTS) / (_RESIZING_ENDS - _RESIZING_STARTS)
        if growth >= 1:
            return pixel_values
        first_scale = self.args.progressive_resizing
        scale = first_scale + (1 - first_scale) * growth
        patch_size = self.network.config.patch_size
        size = [max(1, round(side * scale / patch_size)) * patch_size for side in pixel_values.shape[-2:]]
        return F.interpolate(pixel_values, size, mode="bicubic", antialias=True)

    # The optimizer and its schedule

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        # Parameters are matched by identity, because a LoRA or DDP wrapper changes their names.
        exempt_names = self.network.no_decay_parameters()
        decayed = {parameter for name, parameter in self.network.named_parameters() if name not in exempt_names}
        return [name for name, parameter in model.named_parameters() if parameter in decayed]

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is not None:  # the user's own, or that of an earlier call
            return super().create_optimizer(model)
        args = self.args
        with as_input_error(f"optim={args.optim.value} cannot be used", ImportError, TypeError, ValueError):
            optimizer = super().create_optimizer(model)
        if args.layer_decay < 1 or args.head_learning_rate is not None or args.backbone_learning_rate is not None:
            optimizer.param_groups[:] = split_by_learning_rate(self.network, optimizer.param_groups, args)
        matrices = block_matrices(self.network) if args.muon else set()
        if matrices:
            optimizer = MuonAndAdamW(optimizer, matrices)
        self.optimizer = optimizer
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        length = num_training_steps if self._clock is None else SCHEDULE_LENGTH
        with as_input_error("lr_scheduler_type does not work with these lr_scheduler_kwargs", TypeError, ValueError):
            scheduler = super().create_scheduler(length, optimizer)
        if self._clock is not None and isinstance(scheduler, LambdaLR):
            scheduler.lr_lambdas = [self._clock.drive(schedule) for schedule in scheduler.lr_lambdas]
        return scheduler
