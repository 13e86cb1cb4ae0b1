"""Trainer's card and Hub methods, replaced so that a push holds the model's code and nothing private."""

import logging
import shutil
import time
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo
from transformers import Trainer
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress

from ..hub.loading import is_adapter
from ..hub.model_card import PLOTS, card_text
from ..hub.shared_files import Files, checkpoint_files, in_folder, model_files
from ..hub.uploading import Repository, suggest_retry_command
from ..models.errors import InputError
from ..outputs.files import write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import CARD_NAME
from ..plots.curves import History, plot_learning_curves
from ..tasks.base.task import Task, card_facts

logger = logging.getLogger(__name__)

_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")
# The Hub allows 128 commits an hour. Checkpoints must leave room for the final push, and for other runs.
_MIN_SECONDS_BETWEEN_PUSHES = 600
_MAX_PUSHES_PER_HOUR = 60  # where the user asks for every checkpoint


def split_scores(metrics: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The scores of one split among Trainer's metrics, without their prefix and without timings."""
    named = {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items() if name.startswith(f"{prefix}_")}
    return {name: value for name, value in named.items() if name not in _TIMINGS}


class SharingMixin(Trainer):
    task: Task | None
    repository: Repository
    hub_model_id: str | None
    push_in_progress: PushInProgress | None = None
    _push_times: tuple[float, ...] = ()  # when each checkpoint's upload began, by `time.monotonic`

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self._prepare_repository(token, private, self.args.hub_revision)

    @property
    def _repository_name(self) -> str:
        return self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    def _prepare_repository(self, token: str | None, private: bool | None, revision: str | None) -> None:
        if private is None:
            private = self.args.hub_private_repo
        token = token or self.args.hub_token
        self.repository = Repository.prepare(self._repository_name, private, revision, token, self.args.license)
        self.hub_model_id = self.repository.repo_id

    def _final_scores(self) -> dict[str, dict[str, Any]]:
        """The scores of the weights that the model holds now, by split."""
        state = self.state
        step = state.best_global_step if self.args.load_best_model_at_end else state.global_step
        evaluations = [entry for entry in state.log_history if entry["step"] == step and "eval_runtime" in entry]
        scores = {"validation": split_scores(evaluations[0], "eval")} if evaluations else {}
        return scores | self.scores_since_training

    def create_model_card(
        self,
        *,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        dataset: str | list[str] | None = None,
        scores: dict[str, dict[str, Any]] | None = None,
        command: str | None = None,
        **stock_arguments: Any,
    ) -> None:
        """Write README.md and the learning curves. Of Trainer's other arguments, only `dataset_tags` has an effect."""
        if not self.is_world_process_zero() or self.task is None:
            return
        folder = Path(self.args.output_dir)
        output = OutputFolder(folder)
        if output.is_users("curves.png"):
            logger.warning(f"{folder / 'curves.png'} is your own, so the learning curves do not replace it.")
        else:
            history = History(self.state.log_history, self.task.main_metric_for(self.network.config))
            output.add({"curves.png": plot_learning_curves({self.task.name: history})})

        dataset_name = self.args.dataset_name or stock_arguments.get("dataset_tags") or dataset
        if isinstance(dataset_name, list):
            dataset_name = dataset_name[0]
        if isinstance(tags, str):
            tags = [tags]
        facts = card_facts(
            self.task,
            self.network.config,
            model_name or self._repository_name.rpartition("/")[2],
            scores=self._final_scores() if scores is None else scores,
            base_model=self.network.name_or_path if finetuned_from is None else finetuned_from,
            dataset_name=dataset_name,
            license=license or self.args.license,
            command=command,
            tags=tags or (),
            plots=[name for name in PLOTS if name in output.replaceable],
        )
        with output.replacing() as staging:
            write(staging / CARD_NAME, card_text(self.plain_model(), self.processing_class, facts))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_arguments: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card_arguments)
        self._finish_current_push()

        folder = Path(self.args.output_dir)
        message = commit_message or "End of training"
        revision = revision or self.args.hub_revision
        if private is None:
            private = self.args.hub_private_repo
        with suggest_retry_command(folder, self._repository_name, revision, private=private):
            self._prepare_repository(token, private, revision)
        if blocking:
            return self.repository.upload(folder, message)
        return self.repository.api.run_as_future(self.repository.upload, folder, message)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or not self._is_push_due():
            return
        files = self._files_to_push(Path(checkpoint_folder))
        if not files:
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self._push_times = (*self._push_times, time.monotonic())

        # Training goes on, and may delete the checkpoint before the upload ends.
        staging = TemporaryDirectory(prefix=".upload-", dir=self.args.output_dir)
        copies = _copy_files(files, Path(staging.name))
        job = self.repository.api.run_as_future(self._upload_copies, staging, copies, self.state.global_step)
        unfinished = self.push_in_progress.jobs if self._is_uploading else []  # type: ignore[union-attr]
        self.push_in_progress = PushInProgress([*unfinished, job])

    @property
    def _is_uploading(self) -> bool:
        return self.push_in_progress is not None and not self.push_in_progress.is_done()

    def _is_push_due(self) -> bool:
        if self.args.hub_strategy == HubStrategy.END:
            return False
        if self.control.should_training_stop:  # the Hub should end up with the run's last checkpoint
            return True
        if self._is_uploading and not self.args.hub_always_push:
            return False
        ages = [time.monotonic() - pushed for pushed in self._push_times]
        if self.args.hub_always_push or self.args.hub_strategy == HubStrategy.ALL_CHECKPOINTS:
            has_room = sum(age < 3600 for age in ages) < _MAX_PUSHES_PER_HOUR
            if not has_room:
                logger.warning(f"Step {self.state.global_step} is not uploaded, to stay within the Hub's hourly limit.")
            return has_room
        return all(age >= _MIN_SECONDS_BETWEEN_PUSHES for age in ages)

    def _files_to_push(self, checkpoint: Path) -> Files:
        # An adapter alone is no model. A LoRA run uploads its merged model at the end.
        files = {} if is_adapter(checkpoint) else model_files(checkpoint)
        if self.args.hub_strategy == HubStrategy.CHECKPOINT:
            files |= in_folder("last-checkpoint", checkpoint_files(checkpoint))
        elif self.args.hub_strategy == HubStrategy.ALL_CHECKPOINTS:
            files |= in_folder(checkpoint.name, checkpoint_files(checkpoint))
        return files

    def _upload_copies(self, staging: TemporaryDirectory, files: Files, step: int) -> None:
        with staging:
            try:
                self.repository.commit_model(files, f"Training in progress, step {step}")
            except InputError as error:
                logger.warning(f"Step {step} was not uploaded, and training goes on: {error}")


def _copy_files(files: Files, folder: Path) -> Files:
    """The same files, with a copy in `folder` in place of each that is on disk."""
    copies: Files = {}
    for name, content in files.items():
        if isinstance(content, Path):
            copy = folder / content.name
            if not copy.exists():  # the weights may go to two places in the repository
                shutil.copy(content, copy)
            content = copy
        copies[name] = content
    return copies
