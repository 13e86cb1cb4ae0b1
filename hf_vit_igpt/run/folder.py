"""A run's output folder: where the run works, what it resumes from, and how it comes to replace an earlier run."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ..console import print_status
from ..distributed import run_on_main
from ..models.errors import FileError, InputError, NotFoundError
from ..outputs.files import explain_write_errors, write
from ..outputs.folders import OutputFolder, remove
from ..outputs.integrity import find_checkpoint_damage, has_trainer_state
from ..outputs.ownership import DESCRIPTION, MODEL, RECIPE_NAME, RUN, checkpoints_in, own_recipe
from ..training.checkpoint_transfer import checkpoint_on_every_host
from ..training.resuming import find_latest_checkpoint

logger = logging.getLogger(__name__)

_UNFINISHED_FOLDER = ".unfinished-run"

Resume = str | os.PathLike | bool | None


@dataclass(frozen=True, kw_only=True)
class RunFolder:
    """A run that replaces a model works in a hidden subfolder, so the earlier model stays whole until the run ends."""

    path: Path
    work: Path  # `path`, or that subfolder
    checkpoint: Path | None = None  # to resume from; it may belong to another folder
    recipe_folder: Path | None = None  # where the recipe of a resumed or restarted run lies
    is_temporary: bool = False

    @property
    def resumes_in_place(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.parent.resolve() == self.work.resolve()

    @property
    def staging(self) -> Path:
        """The finished model and all that describes it are collected here, and then appear together."""
        return OutputFolder(self.work).staging

    def check_not_source(self, source: str, needs_source: bool) -> None:
        """The earlier run is deleted when this one ends. `needs_source` is for an adapter, which needs its base."""
        start = Path(source).resolve()
        folder = self.path.resolve()
        would_be_deleted = start in checkpoints_in(folder) or (needs_source and start == folder)
        if would_be_deleted and not self.resumes_in_place:
            raise InputError(f"this run would replace {start}, which it starts from; choose another output_dir")

    def check_not_teacher(self, teacher: str | None) -> None:
        if teacher is None:
            return
        folder = self.path.resolve()
        if Path(teacher).resolve() in (folder, *checkpoints_in(folder)):
            raise InputError(f"this run would replace its teacher, {teacher}; choose another output_dir")

    def begin(self, recipe_text: str) -> None:
        """Save the recipe before the first step, so that a run which is killed can be resumed with it.

        A run that resumes in place keeps its earlier recipe until `save_recipe`.
        """
        if self.checkpoint is not None:
            print_status(f"Resuming {self.checkpoint}.")
        if self.work != self.path:
            print_status(f"This run works in {self.work}, and replaces the model in {self.path} when it has ended.")
        if self.resumes_in_place:
            return
        with explain_write_errors(self.path):
            remove(self.path / _UNFINISHED_FOLDER)  # what an earlier try left behind must not be taken for this run's
            with OutputFolder(self.work).replacing(RUN) as staging:
                write(staging / RECIPE_NAME, recipe_text)

    def save_recipe(self, recipe_text: str) -> None:
        with explain_write_errors(self.path), OutputFolder(self.work).replacing() as staging:
            write(staging / RECIPE_NAME, recipe_text)

    def abandon(self) -> None:
        """Forget a failed run that has nothing to resume, so that `resume_from_checkpoint` means the earlier run."""
        if self.work != self.path and not any(map(has_trainer_state, checkpoints_in(self.work))):
            shutil.rmtree(self.work, ignore_errors=True)

    def commit(self) -> None:
        """Put the staged files in the place of any earlier model."""
        OutputFolder(self.work).take(self.staging, MODEL, DESCRIPTION)
        if self.work != self.path:
            OutputFolder(self.path).take(self.work, MODEL, DESCRIPTION, RUN)


@contextmanager
def open_run_folder(
    output_dir: str | os.PathLike | None, resume: Resume = None, overwrite: bool = False
) -> Iterator[RunFolder]:
    """Lock the folder for the length of the run. Without `output_dir`, the folder is a temporary one.

    In a distributed run, the main process's folder is the one that counts. Other hosts get a copy of its checkpoint.
    """
    with ExitStack() as cleanup:
        folder = run_on_main(partial(_claim_folder, output_dir, resume, overwrite, cleanup))
        if folder.checkpoint is not None:
            checkpoint = cleanup.enter_context(checkpoint_on_every_host(folder.checkpoint))
            folder = replace(folder, checkpoint=checkpoint)
        yield folder


def _claim_folder(
    output_dir: str | os.PathLike | None, resume: Resume, overwrite: bool, cleanup: ExitStack
) -> RunFolder:
    output = OutputFolder(cleanup.enter_context(TemporaryDirectory()) if output_dir is None else output_dir)
    existed = output.path.is_dir()
    cleanup.enter_context(output.locked())

    resume_word = str(resume).lower()
    if resume_word == "true":
        folder = _resume_latest(output.path, existed)
    elif resume_word in ("none", "false"):
        folder = RunFolder(path=output.path, work=output.path)
    else:
        folder = _resume_named(output.path, Path(str(resume)).expanduser())

    work = folder.work
    if not folder.resumes_in_place and work == output.path:
        output.check_free(overwrite)
        if output.holds_model():
            work = output.path / _UNFINISHED_FOLDER
    folder = replace(folder, work=work, is_temporary=output_dir is None)
    cleanup.callback(shutil.rmtree, folder.staging, ignore_errors=True)
    return folder


def _resume_latest(path: Path, existed: bool) -> RunFolder:
    unfinished = path / _UNFINISHED_FOLDER
    work = unfinished if own_recipe(unfinished) else path
    checkpoint = find_latest_checkpoint(work)
    if checkpoint is None:
        is_empty = existed and not any(work.glob("[!.]*"))
        has_begun = is_empty or own_recipe(work) is not None or OutputFolder(work).staging.exists()
        if not has_begun or (work / "config.json").exists():
            raise NotFoundError(f"there is no checkpoint to resume in {path}")
        logger.warning(f"The run in {path} stopped before its first checkpoint, so it starts again.")
    return RunFolder(path=path, work=work, checkpoint=checkpoint, recipe_folder=work)


def _resume_named(path: Path, checkpoint: Path) -> RunFolder:
    unfinished = path / _UNFINISHED_FOLDER
    is_missing_here = checkpoint.parent.resolve() == path.resolve() and not checkpoint.exists()
    if is_missing_here and (unfinished / checkpoint.name).exists():
        checkpoint = unfinished / checkpoint.name
    if not has_trainer_state(checkpoint):
        raise NotFoundError(f"there is no checkpoint to resume in {checkpoint}")
    damage = find_checkpoint_damage(checkpoint)
    if damage is not None:
        raise FileError(f"cannot resume {checkpoint}: {damage}. Resume an earlier checkpoint")
    work = unfinished if checkpoint.parent.resolve() == unfinished.resolve() else path
    return RunFolder(path=path, work=work, checkpoint=checkpoint, recipe_folder=checkpoint.parent)
