"""`TrainingArguments` with timm's recipe added. Everything added is off by default."""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..data.augmentation import Augmentation, option
from ..distributed import is_launched
from ..hardware import has_accelerator, has_fast_bf16, has_nccl, process_device
from ..models.errors import InputError, as_input_error
from ..ranges import check_ranges
from ..tasks import TASKS
from ..tasks.base.options import TASK_ARGUMENTS
from ..tasks.base.task import LOWER


def is_lower_better(metric: str) -> bool:
    """`metric` may have a prefix, such as `eval_`."""
    names = [name for task in TASKS for name, direction in task.metrics.items() if direction is LOWER]
    return metric.endswith(("loss", *names))


@dataclass
class VisionTrainingArguments(Augmentation, TrainingArguments):
    layer_decay: float = option(1.0, "Each layer learns this many times as fast as the one above. 1 is off.")
    head_learning_rate: float | None = option(None, "Learning rate of the head, where it should differ.")
    backbone_learning_rate: float | None = option(None, "Learning rate of the backbone, ResNet or discriminator.")
    freeze_backbone: bool = option(False, "Train the head alone.")
    patch_dropout: float | None = option(None, "Fraction of its patches that a ViT classifier skips in training.")
    token_fraction: float = option(
        1.0, "A ViT's upper blocks train on this fraction of the patches, drawn by salience."
    )
    class_weights: list[str] | None = option(None, "`balanced`, or one weight per class in the model's order.")
    ema_decay: float | None = option(None, "Evaluate and save a moving average of the weights, such as 0.999.")
    early_stopping_patience: int | None = option(None, "Stop after this many evaluations without a new best.")
    auto_bf16: bool = option(False, "Use bf16 mixed precision if the hardware computes it natively.")
    num_preview_images: int = option(0, "Samples that a generative model saves into samples/ at each evaluation.")
    lora_rank: int | None = option(None, "Train low-rank adapters of this rank, and the head, not the whole model.")
    lora_alpha: float | None = option(None, "Adapters are scaled by this over their rank. The default is the rank.")
    license: str | None = option(None, "The model's licence, for its card, as a Hub identifier such as apache-2.0.")
    dataset_name: str | None = option(None, "The data's name or Hub id, for the card.")
    progressive_resizing: float = option(1.0, "A ViT classifier's early steps see this fraction of the side. 1 is off.")
    time_limit: float | None = option(None, "Seconds that the whole schedule is fitted into.")
    frozen_blocks: int = option(0, "Leave the embeddings and this many of the lowest blocks untrained. 0 is off.")
    muon: bool = option(
        False, "Train the blocks' matrices with Muon, at the same learning rate, and the rest with `optim`."
    )

    remove_unused_columns: bool = option(False, "Off, because the collator needs the raw image column.")
    ddp_find_unused_parameters: bool | None = option(False, "Off, except for a model whose steps skip parameters.")
    logging_nan_inf_filter: bool = option(False, "Off, so that a loss of NaN is not logged as a plausible number.")

    def __post_init__(self) -> None:
        self.check_values()
        self._adapt_to_hardware()
        if self.early_stopping_patience is not None:
            self.load_best_model_at_end = True
            self.restore_callback_states_from_checkpoint = True
        if self.metric_for_best_model and self.greater_is_better is None:  # type: ignore[has-type]
            self.greater_is_better = not is_lower_better(self.metric_for_best_model)
        with as_input_error("a training argument is wrong", ValueError, TypeError):
            super().__post_init__()
        if self.device.type == "cpu":  # several processes may get cpu:0, onto which no checkpoint loads
            self._setup_devices = torch.device("cpu")
        for name in self.report_to:
            if name not in get_available_reporting_integrations():
                raise InputError(f"report_to={name} is unknown, or its library is not installed")

    def _adapt_to_hardware(self) -> None:
        if not has_accelerator():
            # Without this, processes under torchrun would each train a model of their own.
            self.use_cpu = True
        uses_cuda = not self.use_cpu and torch.cuda.is_available()
        if not uses_cuda:
            self.dataloader_pin_memory = False
        if uses_cuda and is_launched() and not has_nccl():
            self.ddp_backend: str | None = self.ddp_backend or "gloo"
        if self.auto_bf16 and not self.fp16 and has_fast_bf16(self.use_cpu):
            self.bf16 = True

    def check_values(self) -> None:
        """Refuse a value that is out of range, or that contradicts another."""
        check_ranges(vars(self))
        if self.lora_rank and self.freeze_backbone:
            raise InputError("lora_rank freezes the backbone's own weights already; leave freeze_backbone out")
        if self.lora_rank and self.frozen_blocks:
            raise InputError("lora_rank adapts every block; leave frozen_blocks out")
        if self.time_limit is not None and self.warmup_steps >= 1:
            raise InputError("with time_limit, give warmup_steps as a fraction of the run, such as 0.1")
        if self.early_stopping_patience is not None and self.eval_strategy == "no":
            raise InputError("early_stopping_patience needs evaluations: set eval_strategy to epoch or steps")

    def enabled_task_options(self) -> list[str]:
        """Return the names of the arguments that are switched on, among those that only some tasks can use."""
        defaults = {field.name: field.default for field in fields(self)}
        return [name for name in TASK_ARGUMENTS if getattr(self, name) != defaults[name]]

    def get_warmup_steps(self, num_training_steps: int) -> int:
        # The first step of a warm-up has a learning rate of 0, so a run of one step would learn nothing.
        if num_training_steps == 1:
            return 0
        num_steps = super().get_warmup_steps(num_training_steps)
        if self.lr_scheduler_type == "polynomial" and num_steps == num_training_steps:
            return num_steps - 1  # that schedule divides by the number of steps that are left
        return num_steps

    def place_on(self, device: torch.device) -> None:
        """Train on this one accelerator. Trainer would take the first GPU, and spread each batch over all of them."""
        device = process_device(device)
        torch.accelerator.set_device_index(device)
        self._setup_devices = device
        self.distributed_state.device = device
        self._n_gpu = 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "hub_token": None}  # Trainer pickles its arguments into every checkpoint

    def __copy__(self) -> Self:
        # The default would go through `__getstate__`, and lose the token.
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    @classmethod
    def from_stock(cls, stock: TrainingArguments) -> Self:
        return cls(**{field.name: getattr(stock, field.name) for field in fields(TrainingArguments) if field.init})
