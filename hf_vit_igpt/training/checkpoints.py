"""What the trainer saves and restores: averaged weights and adapters where there are any, and never half a model."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer

from .ema import WeightAverage
from .lora import merged_copy, unwrapped


class CheckpointsMixin(Trainer):
    weight_average: WeightAverage | None = None
    _saves_checkpoint = False

    @property
    def network(self) -> Any:
        """The model, inside its LoRA wrapper if it has one."""
        return unwrapped(self.model)

    def plain_model(self) -> Any:
        """The model or, under LoRA, a copy with the adapters merged in."""
        return self.model if self.network is self.model else merged_copy(self.model)

    def _averaged(self) -> Any:
        return nullcontext() if self.weight_average is None else self.weight_average.applied()

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """Under LoRA a checkpoint holds the adapter; a finished model is merged, with the adapter in a folder."""
        folder = Path(output_dir or self.args.output_dir)
        if self.network is self.model or not self.args.should_save:
            super()._save(output_dir, state_dict)
            return
        adapter = folder if self._saves_checkpoint else folder / "adapter"
        super()._save(str(adapter), state_dict)
        self.network.config.architectures = [type(self.network).__name__]
        self.network.config.save_pretrained(adapter)  # the labels and sizes, which the base model lacks
        if adapter != folder:
            self.plain_model().save_pretrained(folder)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.weight_average is not None and self.args.should_save and not self.args.save_only_model:
            folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
            self.weight_average.save_training_weights(folder)
        self._saves_checkpoint = True
        try:
            with self._averaged():
                super()._save_checkpoint(model, trial)
        finally:
            self._saves_checkpoint = False

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.weight_average is not None:
            self.weight_average.resume_from = Path(resume_from_checkpoint)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if strays := [*load_result.missing_keys, *load_result.unexpected_keys]:
            raise ValueError(f"the checkpoint is of another model: {len(strays)} tensors differ, such as {strays[0]}")
