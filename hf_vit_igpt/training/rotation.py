"""Deleting old checkpoints, and leaving alone the user's folders that are named like checkpoints."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..distributed import broadcast_from_main
from ..models.errors import ExistsError
from ..outputs.files import explain_write_errors
from ..outputs.folders import remove
from ..outputs.integrity import has_trainer_state
from ..outputs.ownership import checkpoints_in, is_own_checkpoint, named_as_checkpoints, step_of


class ProtectUserFolders(TrainerCallback):
    """Refuses, before the first step, a run that could come to save a checkpoint over a folder of the user's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not args.should_save:
            return
        for path in named_as_checkpoints(self.folder):
            if state.global_step < step_of(path) <= state.max_steps and not is_own_checkpoint(path):
                raise ExistsError(
                    f"this run could replace {path}, which hf-vit-igpt did not write; move it, or choose another folder"
                )


class RotateCheckpoints(TrainerCallback):
    """Keeps `limit` of our checkpoints, and keeps track of the best one in every process.

    transformers' `rotate_checkpoints` will not do. It deletes any folder that matches `checkpoint-*`, such as a user's
    `checkpoint-final`, and if it is interrupted it leaves half a checkpoint under the name of a whole one.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder = folder
        self.limit = limit or 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._locate_best(state)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._locate_best(state)
        if not args.should_save or self.limit <= 0:
            return
        protected_steps = {state.global_step}
        if args.load_best_model_at_end or self.limit > 1:
            protected_steps.add(state.best_global_step)
        checkpoints = checkpoints_in(self.folder)
        unprotected = [path for path in checkpoints if step_of(path) not in protected_steps]
        # Checkpoints of later steps are left from an abandoned attempt. They go first, and then the oldest.
        abandoned = [path for path in unprotected if step_of(path) > state.global_step]
        earlier = [path for path in unprotected if step_of(path) < state.global_step]
        num_too_many = max(0, len(checkpoints) - self.limit)
        with explain_write_errors(self.folder):
            for path in (abandoned + earlier)[:num_too_many]:
                remove(path)

    def _locate_best(self, state: TrainerState) -> None:
        best = self.folder / f"checkpoint-{state.best_global_step}"
        if has_trainer_state(best):  # the path in a resumed state is stale if the run's folder has moved
            state.best_model_checkpoint = str(best)
        # Trainer forgets a best checkpoint that it cannot see, so another host would end with the last weights.
        state.best_model_checkpoint = broadcast_from_main(state.best_model_checkpoint)
