"""What the trainer saves and restores: averaged weights and adapters where there are any, and never half a model."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from .ema import WeightAverage
from .lora import adapter_rank, merged_copy, unwrapped


def checkpoints_in(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last, so a checkpoint without one was cut short."""
    try:
        return "global_step" in json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False


def newest_whole_checkpoint(folder: Path) -> Path | None:
    return next(filter(is_whole, reversed(checkpoints_in(folder))), None)


@contextmanager
def _explained_write(folder: Path) -> Iterator[None]:
    """PyTorch and safetensors report a full disk in errors of their own, PyTorch without saying so."""
    try:
        yield
    except (SafetensorError, RuntimeError, OSError) as error:
        is_ours = isinstance(error, OSError) and error.errno is None
        if is_ours or (isinstance(error, RuntimeError) and "inline_container" not in str(error)):
            raise
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        raise OSError(
            f"could not write {folder}, whose disk has {shutil.disk_usage(existing).free // 10**6:,} MB free "
            f"({error}). Earlier checkpoints are kept: make room, then resume"
        ) from error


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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with _explained_write(Path(output_dir or self.args.output_dir)):
            super().save_model(output_dir, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # The loss is checked only when it is logged, and a spoiled checkpoint would push out the good ones.
        if not self.is_fsdp_enabled and not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise FloatingPointError(f"the weights became nan by step {self.state.global_step}; lower learning_rate")
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        self._saves_checkpoint = True
        try:
            with _explained_write(folder):
                if self.args.should_save:
                    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)  # an earlier try's would vouch for this one
                    if self.weight_average is not None and not self.args.save_only_model:
                        self.weight_average.save_training_weights(folder)
                with self._averaged():
                    super()._save_checkpoint(model, trial)
        except OSError:
            if not is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            self._saves_checkpoint = False

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the state is written next, and marks every process's files as whole

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not is_whole(Path(resume_from_checkpoint)):
            raise FileNotFoundError(f"{resume_from_checkpoint} is no checkpoint, or was cut short while it was written")
        saved_rank = adapter_rank(resume_from_checkpoint)
        if saved_rank != (None if self.network is self.model else self.model.active_peft_config.r):
            raise ValueError(
                f"{resume_from_checkpoint} was trained with lora_rank={saved_rank}; resume it with the same"
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.weight_average is not None:
            self.weight_average.resume_from = Path(resume_from_checkpoint)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if strays := [*load_result.missing_keys, *load_result.unexpected_keys]:
            raise ValueError(f"the checkpoint is of another model: {len(strays)} tensors differ, such as {strays[0]}")
