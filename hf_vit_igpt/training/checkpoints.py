"""What the trainer saves and restores: averaged weights and adapters where there are any, and never half a model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from transformers import Trainer, TrainerCallback

from ..data.rows import ImageRows
from ..data.split_record import SplitRecord
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import ExistsError, InputError, NotFoundError
from ..models.remote_code import saved_code
from ..outputs.files import explain_write_errors
from ..outputs.folders import OutputFolder, remove
from ..outputs.integrity import find_checkpoint_damage, has_trainer_state
from ..outputs.ownership import MODEL, checkpoints_in, is_own_checkpoint, named_as_checkpoints, step_of
from .callbacks import DivergedError
from .ema import EMACallback
from .lora import adapter_rank, merged_copy, unwrapped
from .resuming import check_classes, check_preprocessing, check_task, check_tensors, warn_of_changed_images


class RoomForCheckpoints(TrainerCallback):
    """Stops a run, before its first step, that could come to save over a folder of the user's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for path in named_as_checkpoints(self.folder):
            if state.global_step < step_of(path) <= state.max_steps and not is_own_checkpoint(path):
                raise ExistsError(
                    f"this run could replace {path}, which hf-vit-igpt did not write; move it, or choose another folder"
                )


class Rotation(TrainerCallback):
    """Keeps `limit` of our checkpoints. Trainer's own rotation would delete any folder whose name starts as theirs."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if has_trainer_state(
            best := Path(args.output_dir, f"checkpoint-{state.best_global_step}")
        ):  # the run may have moved
            state.best_model_checkpoint = str(best)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not args.should_save or not self.limit or self.limit < 0:
            return
        found = checkpoints_in(Path(args.output_dir))
        needed = {state.global_step, state.best_global_step if args.load_best_model_at_end or self.limit > 1 else None}
        spare = [path for path in found if step_of(path) not in needed]
        spare.sort(key=lambda path: step_of(path) < state.global_step)  # later ones are of an abandoned try
        with explain_write_errors(Path(args.output_dir)):
            for path in spare[: max(0, len(found) - self.limit)]:
                remove(path)


class CheckpointsMixin(Trainer):
    ema: EMACallback | None = None
    eval_dataset: Any
    _saves_checkpoint = False
    _split_record: SplitRecord | None = None

    @property
    def network(self) -> VisionPreTrainedModel:
        """The model, inside its LoRA wrapper if it has one."""
        return unwrapped(self.model)

    def plain_model(self) -> VisionPreTrainedModel:
        """The model or, under LoRA, a copy with the adapters merged in."""
        return self.model if self.network is self.model else merged_copy(self.model)

    def _averaged(self) -> AbstractContextManager:
        return nullcontext() if self.ema is None else self.ema.applied()

    @contextmanager
    def _own_rotation(self) -> Iterator[None]:
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        callbacks = [RoomForCheckpoints(Path(self.args.output_dir)), Rotation(limit)]
        self.callback_handler.callbacks[:0] = callbacks
        try:
            yield
        finally:
            self.args.save_total_limit = limit
            for callback in callbacks:
                self.remove_callback(callback)

    def _write_model(self, folder: Path) -> None:
        """Under LoRA a checkpoint holds the adapter; a finished model is merged, with the adapter in a folder."""
        is_adapted = self.network is not self.model
        first = folder / "adapter" if is_adapted and not self._saves_checkpoint else folder
        super().save_model(str(first), _internal_call=True)
        if is_adapted and self.args.should_save:
            self.network.config.architectures = [type(self.network).__name__]
            self.network.config.save_pretrained(first)  # the labels and sizes, which the base model lacks
            if first != folder:
                for part in filter(None, (self.plain_model(), self.processing_class)):
                    part.save_pretrained(folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call and folder == Path(self.args.output_dir):
            pass  # the push saves it
        elif self._saves_checkpoint or not self.args.should_save:
            self._write_model(folder)
        else:
            output = OutputFolder(folder)
            if self.processing_class is None:  # one that the user saved there stays
                output.spared = {"preprocessor_config.json", *(file.name for file in saved_code(folder))}
            with output.replacing(MODEL) as staging:
                self._write_model(staging)
                self.split_record.save(staging)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # A spoiled checkpoint would push out the good ones.
        if not self.is_fsdp_enabled and not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise DivergedError(f"the weights became nan by step {self.state.global_step}; lower learning_rate")
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        self._saves_checkpoint = True
        try:
            with explain_write_errors(folder, ". Earlier checkpoints are kept: make room, then resume"):
                if self.args.should_save:
                    remove(folder)  # an earlier try's state would vouch for this one
                    self.split_record.save(folder)
                    if self.ema is not None and not self.args.save_only_model:
                        self.ema.save_training_weights(folder)
                self.accelerator.wait_for_everyone()
                with self._averaged():
                    super()._save_checkpoint(model, trial)
        except OSError:
            if not has_trainer_state(folder):
                remove(folder)
            raise
        finally:
            self._saves_checkpoint = False

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the state is written next, and marks every process's files as whole

    @property
    def split_record(self) -> SplitRecord:
        """Which images the model is trained on, and which it is validated on."""
        if self._split_record is None:
            self._split_record = SplitRecord.from_splits(**self._raw_splits())
        return self._split_record

    def _raw_splits(self) -> dict[str, object]:
        """The datasets of raw images. One that holds a user's own model inputs is None."""
        splits = {"train": self.train_dataset, "validation": self.eval_dataset}
        return {name: rows.source if isinstance(rows, ImageRows) else None for name, rows in splits.items()}

    def _prepare_to_resume(self, checkpoint: Path) -> None:
        damage = find_checkpoint_damage(checkpoint)
        if damage is not None:
            raise NotFoundError(f"{checkpoint} is no checkpoint, or was cut short while it was written: {damage}")
        saved_rank, config = adapter_rank(checkpoint), self.network.config
        if saved_rank != (None if self.network is self.model else self.model.active_peft_config.r):
            raise InputError(f"{checkpoint} was trained with lora_rank={saved_rank}; resume it with the same")
        check_task(checkpoint, config.task, type(self.network))
        check_classes(checkpoint, config.class_names)
        if isinstance(self.processing_class, VisionImageProcessor):
            check_preprocessing(checkpoint, self.processing_class)
        if not self.is_fsdp_enabled:
            check_tensors(checkpoint, {name: tuple(value.shape) for name, value in self.model.state_dict().items()})
        if self.ema is not None:
            self.ema.resume_from = checkpoint
        self._resume_split(checkpoint)

    def _resume_split(self, checkpoint: Path) -> None:
        """Never validate on an image that the checkpoint was trained on."""
        before = SplitRecord.load(checkpoint, self._raw_splits())
        if before is None:
            return
        now = SplitRecord.from_splits(**self._raw_splits())
        warn_of_changed_images(before, now)
        is_trained = before.is_trained_only(now.validation_keys)
        if is_trained.any():
            if is_trained.all():
                raise InputError(f"cannot resume {checkpoint}: it was trained on every image of eval_dataset")
            self.eval_dataset = self._as_rows(self.eval_dataset.source.select(np.flatnonzero(~is_trained)))
            now = SplitRecord.from_splits(**self._raw_splits())
        self._split_record = before.extended_by(now)
