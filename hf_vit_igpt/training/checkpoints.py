"""What the trainer saves and restores: averaged weights and adapters where there are any, and never half a model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from torch import nn
from transformers.utils import IMAGE_PROCESSOR_NAME

from ..data.rows import ImageRows
from ..data.split_record import SplitRecord
from ..distributed import run_on_main
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, NotFoundError
from ..models.remote_code import saved_code
from ..models.saving import apply_umask_to_weights
from ..outputs.files import explain_write_errors
from ..outputs.folders import OutputFolder, remove
from ..outputs.integrity import find_checkpoint_damage, has_trainer_state
from ..outputs.ownership import MODEL
from .callbacks import DivergedError
from .checkpoint_transfer import checkpoint_on_every_host
from .ema import EMACallback
from .feeding import FeedingMixin
from .lora import merge_into_copy, read_adapter_rank
from .overrides import override_attributes
from .resuming import (
    check_classes,
    check_fsdp,
    check_preprocessing,
    check_task,
    check_tensors,
    find_latest_checkpoint,
    warn_of_changed_images,
)
from .rotation import ProtectUserFolders, RotateCheckpoints


class CheckpointsMixin(FeedingMixin):
    ema: EMACallback | None = None
    _is_saving_checkpoint = False
    _split_record: SplitRecord | None = None

    @property
    def _has_adapter(self) -> bool:
        return self.network is not self.model

    def plain_model(self) -> VisionPreTrainedModel:
        """The model or, under LoRA, a copy with the adapters merged in."""
        return merge_into_copy(self.model) if self._has_adapter else self.model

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

    def _use_ema_weights(self) -> AbstractContextManager:
        return nullcontext() if self.ema is None else self.ema.applied()

    # Saving a finished model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self._is_saving_checkpoint:
            self._write_weights(folder)
            return
        pushes = self.args.push_to_hub and not _internal_call
        is_saved_by_push = pushes and folder == Path(self.args.output_dir)
        if not is_saved_by_push:
            self._replace_model(folder)
        if pushes:
            self.push_to_hub(commit_message="Model save")

    def _replace_model(self, folder: Path) -> None:
        if not self.args.should_save:
            self.write_model(folder)  # this writes nothing, but under FSDP it sends this process's shards
            return
        output = OutputFolder(folder)
        if self.processing_class is None:  # a processor that the user saved there stays
            processor_code = saved_code(folder, (IMAGE_PROCESSOR_NAME,))
            output.spared = {IMAGE_PROCESSOR_NAME, *(file.name for file in processor_code)}
        with output.replacing(MODEL) as staging:
            self.write_model(staging)
            self.split_record.save(staging)

    def write_model(self, folder: Path) -> None:
        """Write the model straight into an empty folder. All processes must call this.

        Under LoRA the folder gets the merged model, and its subfolder `adapter` gets the adapter.
        """
        if not self._has_adapter:
            self._write_weights(folder)
            return
        self._write_weights(folder / "adapter")
        if self.args.should_save:
            self.plain_model().save_pretrained(folder)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)

    def _write_weights(self, folder: Path) -> None:
        """Write the config, the processor and what is trained: the model's weights, or under LoRA the adapter's."""
        if self.is_fsdp_enabled:
            # Trainer would write nothing unless FSDP's state dict type is FULL_STATE_DICT.
            state_dict = self.accelerator.get_state_dict(self.model)
            if self.args.should_save:
                self._save(str(folder), state_dict=state_dict)
            return
        super().save_model(str(folder), _internal_call=True)
        if self._has_adapter and self.args.should_save:
            apply_umask_to_weights(folder)
            self.network.config.architectures = [type(self.network).__name__]
            self.network.config.save_pretrained(folder)  # the labels and sizes, which the base model lacks

    # Saving checkpoints

    @contextmanager
    def _manage_checkpoints(self, folder: Path) -> Iterator[None]:
        """Replace Trainer's rotation of checkpoints by ours, for one run."""
        callbacks = [ProtectUserFolders(folder), RotateCheckpoints(folder, self.args.save_total_limit)]
        self.callback_handler.callbacks[:0] = callbacks
        try:
            with override_attributes(self.args, save_total_limit=None):
                yield
        finally:
            for callback in callbacks:
                self.remove_callback(callback)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._check_weights_are_finite()  # a spoiled checkpoint would push out the good ones
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        try:
            with explain_write_errors(folder, ". Earlier checkpoints are kept: make room, then resume"):
                if self.args.should_save:
                    remove(folder)  # an earlier attempt's trainer state would make this one look complete
                    self.split_record.save(folder)
                    if self.ema is not None and not self.args.save_only_model:
                        self.ema.save_training_weights(folder)
                self.accelerator.wait_for_everyone()
                with self._use_ema_weights(), override_attributes(self, _is_saving_checkpoint=True):
                    super()._save_checkpoint(model, trial)
        except OSError:
            if self.args.should_save and not has_trainer_state(folder):
                remove(folder)
            raise

    def _check_weights_are_finite(self) -> None:
        # Under FSDP a parameter is a DTensor, of which each process checks its own shard.
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in self.model.parameters())
        is_finite = all(shard.isfinite().all() for shard in shards)
        if not all(gather_object([is_finite])):
            raise DivergedError(f"the weights became nan by step {self.state.global_step}; lower learning_rate")

    def _save_rng_state(self, output_dir: str) -> None:
        """Trainer has each process write its own file, which would scatter a checkpoint over the hosts."""
        if self.args.world_size == 1:
            super()._save_rng_state(output_dir)
            return
        with TemporaryDirectory() as own_folder:
            super()._save_rng_state(own_folder)
            files = gather_object([(file.name, file.read_bytes()) for file in Path(own_folder).iterdir()])
        if self.args.should_save:
            for name, content in files:
                Path(output_dir, name).write_bytes(content)

    # Loading checkpoints

    def _load_best_model(self) -> None:
        with checkpoint_on_every_host(Path(self.state.best_model_checkpoint)) as checkpoint:
            with override_attributes(self.state, best_model_checkpoint=str(checkpoint)):
                super()._load_best_model()
            self.accelerator.wait_for_everyone()  # before a host's copy is deleted

    def _prepare_to_resume(self, resume: str | PathLike | bool, cleanup: ExitStack) -> Path:
        """Find the checkpoint, check that it fits this run, and return where this process can read it."""
        checkpoint = run_on_main(partial(self._find_checkpoint, resume))
        if not isinstance(resume, bool):
            checkpoint = Path(resume)  # each host may keep it under another path
        checkpoint = cleanup.enter_context(checkpoint_on_every_host(checkpoint))

        saved_rank = read_adapter_rank(checkpoint)
        own_rank = self.model.active_peft_config.r if self._has_adapter else None
        if saved_rank != own_rank:
            raise InputError(f"{checkpoint} was trained with lora_rank={saved_rank}; resume it with the same")
        check_fsdp(checkpoint, self.is_fsdp_enabled)
        check_task(checkpoint, self.network.config.task, type(self.network))
        check_classes(checkpoint, self.network.config.class_names)
        if isinstance(self.processing_class, VisionImageProcessor):
            check_preprocessing(checkpoint, self.processing_class)
        check_tensors(checkpoint, {name: tuple(value.shape) for name, value in self.model.state_dict().items()})

        if self.ema is not None:
            self.ema.resume_from = checkpoint
        self._resume_split(checkpoint)
        return checkpoint

    def _find_checkpoint(self, resume: str | PathLike | bool) -> Path:
        if isinstance(resume, bool):  # Trainer would take the newest, complete or not
            latest = find_latest_checkpoint(Path(self.args.output_dir))
            if latest is None:
                raise NotFoundError(f"there is no checkpoint to resume in {self.args.output_dir}")
            return latest
        damage = find_checkpoint_damage(Path(resume))
        if damage is not None:
            raise NotFoundError(f"{resume} is no checkpoint, or was cut short while it was written: {damage}")
        return Path(resume)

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
