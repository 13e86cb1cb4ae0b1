"""A training run's output folder: where the run works, what it resumes from, and how it comes to replace another."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from ..models.errors import InputError, NotFoundError
from ..outputs.files import explain_write_errors, write
from ..outputs.folders import OutputFolder, remove
from ..outputs.ownership import (
    DESCRIPTION,
    MODEL,
    RECIPE_HEADING,
    RECIPE_NAMES,
    RUN,
    checkpoints_in,
    is_whole,
    latest_complete_checkpoint,
    own_recipe,
)
from ..training.console import print_status
from ..training.resuming import refuse_change

logger = logging.getLogger(__name__)

_UNFINISHED = ".unfinished-run"
_SECRET_OPTIONS = ("hub_token",)


def recipe_text(options: dict[str, Any]) -> str:
    """The settings that the run used, in the form that `--config` reads."""
    kept = {name: value for name, value in options.items() if name not in _SECRET_OPTIONS and value is not None}
    kept |= {"label_separator": "none"} if kept.get("label_separator") == "" else {}  # an empty value means no key
    plain = json.loads(json.dumps(kept, default=str))
    return f"{RECIPE_HEADING}\n{yaml.safe_dump(plain, allow_unicode=True, sort_keys=False)}"


class RunFolder:
    """A run that replaces a model works in a hidden subfolder, so the earlier one stays whole until it has ended."""

    def __init__(self, path: str | os.PathLike, resume: Any, overwrite: bool) -> None:
        self.output = OutputFolder(path)
        self.path, unfinished = self.output.path, self.output.path / _UNFINISHED
        wants_newest = str(resume).lower() in ("true", "latest")
        self.checkpoint, self.resumes_here, self.work = None, False, self.path
        if wants_newest:
            self.work = unfinished if own_recipe(unfinished) else self.path
            is_bare = OutputFolder(self.work).path.is_dir() and not any(self.work.glob("[!.]*"))
            has_begun = is_bare or OutputFolder(self.work).staging.exists() or own_recipe(self.work)
            self.checkpoint = latest_complete_checkpoint(self.work)
            if self.checkpoint is None:
                if not has_begun or (self.work / "config.json").exists():
                    raise NotFoundError(f"there is no checkpoint to resume in {self.path}")
                logger.warning(f"The run in {self.path} stopped before its first checkpoint, so it starts again.")
        elif str(resume).lower() not in ("none", "false"):
            self.checkpoint = Path(resume).expanduser()
            if self.checkpoint.parent.resolve() == self.path.resolve() and not self.checkpoint.exists():
                self.checkpoint = unfinished / self.checkpoint.name
            if not is_whole(self.checkpoint):
                raise NotFoundError(f"there is no checkpoint to resume in {resume}")
            self.work = unfinished if self.checkpoint.parent.resolve() == unfinished.resolve() else self.path
        self.resumes_here = self.checkpoint is not None and self.checkpoint.parent.resolve() == self.work.resolve()
        if not self.resumes_here and self.work == self.path:
            self.output.check_free(overwrite)
            self.work = unfinished if self.output.holds_model() else self.path

    def saved_option(self, name: str) -> Any:
        """From the recipe of the run that is resumed."""
        recipe = own_recipe(self.checkpoint.parent if self.checkpoint else self.work)
        return recipe and yaml.safe_load(recipe.read_bytes()).get(name)

    def check_same(self, sources: dict[str, str | None]) -> None:
        """A resumed run must learn from what it learned from before. One that was in memory can only be asked for."""
        if self.checkpoint is None or not own_recipe(self.checkpoint.parent):
            return
        for name, now in sources.items():
            before = self.saved_option(name)
            if (before and Path(before).resolve()) != (now and Path(now).resolve()):
                raise refuse_change(self.checkpoint, f"its {name} was {before or 'none'}, and is now {now or 'none'}")

    def check_not_source(self, source: str, needs_source: bool) -> None:
        """The earlier run goes when this one ends, but an adapter needs its base for good."""
        start, folder = Path(source).resolve(), self.path.resolve()
        if not self.resumes_here and (start in checkpoints_in(folder) or (needs_source and start == folder)):
            raise InputError(f"this run would replace {start}, which it starts from; choose another output_dir")

    def begin(self, recipe: str) -> None:
        if self.checkpoint is not None:
            print_status(f"Resuming {self.checkpoint}.")
        if self.work != self.path:
            print_status(f"This run works in {self.work}, and replaces the model in {self.path} when it has ended.")
        with explain_write_errors(self.path):
            if not self.resumes_here:
                remove(self.path / _UNFINISHED)
                with OutputFolder(self.work).replacing(RUN) as staging:
                    write(staging / RECIPE_NAMES[0], recipe)

    def abandon(self) -> None:
        """After a failure. With nothing to resume, a later `resume_from_checkpoint` means the earlier run."""
        if self.work != self.path and not latest_complete_checkpoint(self.work):
            shutil.rmtree(self.work, ignore_errors=True)

    def end(self) -> None:
        if self.work != self.path:
            self.output.take(self.work, MODEL, DESCRIPTION, RUN)
