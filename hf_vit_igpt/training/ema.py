"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# A checkpoint's model file holds the average, since that is what was scored. This file holds the live weights.
TRAINING_WEIGHTS_NAME = "training_weights.safetensors"


def _tensors_to_average(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {
        name: value for name, value in model.state_dict().items() if value.is_floating_point() and name not in frozen
    }


class EMACallback(TrainerCallback):
    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.resume_from: Path | None = None
        self.live: dict[str, Tensor] = {}  # these share memory with the model
        self.average: dict[str, Tensor] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.live = _tensors_to_average(kwargs["model"])
        self.average = {name: value.to(torch.float32, copy=True) for name, value in self.live.items()}
        if self.resume_from is not None and (self.resume_from / TRAINING_WEIGHTS_NAME).exists():
            self._load(load_file(self.resume_from / TRAINING_WEIGHTS_NAME))
        self.resume_from = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # The decay warms up, or the initial weights would still dominate the average at the end of a short run.
        decay = min(self.decay, state.global_step / (state.global_step + 9))
        for name, value in self.live.items():
            self.average[name].lerp_(value.float(), 1 - decay)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        loaded_best_model = args.load_best_model_at_end and state.best_model_checkpoint
        if not loaded_best_model:  # a checkpoint's model is an average already
            self._load(self.average)
        self.live = {}
        self.average = {}

    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, value in self.live.items():
            value.copy_(weights[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the average into the model. After training, the model holds it already and this does nothing."""
        training_weights = {name: value.clone() for name, value in self.live.items()}
        self._load(self.average)
        try:
            yield
        finally:
            self._load(training_weights)

    def save_training_weights(self, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        content = save({name: value.contiguous() for name, value in self.live.items()})
        (checkpoint / TRAINING_WEIGHTS_NAME).write_bytes(content)  # `save_file` would ignore the umask
