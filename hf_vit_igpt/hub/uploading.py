"""Uploading a model to a repository on the Hub."""

import json
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    ModelCardData,
    RepoCard,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from ..models.errors import FileError, InputError
from ..outputs.ownership import CARD_NAME, is_generated_card
from .card_publishing import publish_card, read_card, read_shareable_card
from .model_card import PLOTS
from .shared_files import Files, is_tied_to_weights, model_files, plot_files, validation_record

T = TypeVar("T")

_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_RETRY_WAITS = (1, 2, 4)  # seconds


class NoTokenError(PermissionError, FileError):
    pass


def call_hub(action: str, request: Callable[[], T]) -> T:
    """Run `request`, and again while the Hub is busy or down. A failure becomes an `InputError` that names `action`."""
    try:
        for seconds in _RETRY_WAITS:
            try:
                return request()
            except (HfHubHTTPError, json.JSONDecodeError) as error:
                if isinstance(error, HfHubHTTPError) and error.response.status_code not in _TRANSIENT_STATUSES:
                    raise
            time.sleep(seconds)
        return request()
    except InputError:
        raise
    except HfHubHTTPError as error:
        reason = error.server_message or error.response.reason_phrase
        raise FileError(f"the Hub refused to {action}: {reason} ({error.response.status_code})") from error
    except json.JSONDecodeError as error:  # the client parses a gateway's error page as the result of its card check
        raise FileError(f"could not {action}: the Hub answered with an error page, and may be down") from error
    except (httpx.TransportError, ConnectionError, RuntimeError) as error:  # the last: a large file's upload failed
        raise FileError(f"could not {action}: {error}") from error
    except ValueError as error:  # a name, a licence or a card that the client refuses
        raise InputError(f"could not {action}: {error}") from error


@contextmanager
def suggest_retry_command(
    folder: str | os.PathLike, repo_id: str, revision: str | None, **flags: str | bool | None
) -> Iterator[None]:
    """Around the upload of a saved model: add the `push` command that repeats it to any error."""
    try:
        yield
    except InputError as error:
        words = ["hf-vit-igpt", "push", str(folder), repo_id]
        for name, value in {"revision": revision, **flags}.items():
            if value is True:
                words.append(f"--{name}")
            elif value:
                words += [f"--{name}", value]
        raise type(error)(f"{error}. The model is saved in {folder}; try again with `{shlex.join(words)}`") from error


@dataclass(frozen=True, kw_only=True)
class Repository:
    """One branch of a repository that exists, and that the token may write to."""

    api: HfApi
    repo_id: str
    revision: str | None = None
    repo_type: str = "model"

    @classmethod
    def prepare(
        cls, repo_id: str, private: bool | None, revision: str | None, token: str | None, license: str | None
    ) -> Self:
        """Create a model's repository and branch, and find out now whatever would refuse an upload later."""
        if not (token or get_token()):
            raise NoTokenError("pushing needs a token with write access: run `hf auth login`, or set HF_TOKEN")
        api = HfApi(token=token)

        def create() -> str:
            if license:
                ModelCard(f"---\n{ModelCardData(license=license).to_yaml()}\n---\n").validate()
            full_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            api.auth_check(full_id, write=True)  # `create_repo` accepts a repository that the token may only read
            if private and not api.model_info(full_id).private:
                raise InputError(f"{full_id} exists and is public; make it private first, or choose another name")
            if revision and not revision.startswith("refs/pr/"):
                api.create_branch(full_id, branch=revision, exist_ok=True)
            return full_id

        return cls(api=api, repo_id=call_hub(f"write to {repo_id}", create), revision=revision)

    @property
    def name(self) -> str:
        """Without the owner."""
        return self.repo_id.rpartition("/")[2]

    def upload(self, folder: Path, message: str) -> CommitInfo:
        """Upload a model that was saved just now, with its card."""
        with suggest_retry_command(folder, self.repo_id, self.revision):
            files = model_files(folder) | validation_record(folder)
            files |= self.card_files(read_shareable_card(folder), folder)
            return self.commit_model(files, message)

    def card_files(self, card: RepoCard | None, folder: Path, license: str | None = None) -> Files:
        """The card as it is published here, with the plots from `folder` that it shows. Empty if the Hub's stays."""
        text = publish_card(card, self.download(CARD_NAME), self.repo_id, self.revision, license)
        if text is None:
            return {}
        files: Files = {CARD_NAME: text.encode()}
        if card is not None:
            # Only a plot that the folder's own card shows is known to be fit to publish.
            files |= {name: plot for name, plot in plot_files(folder, card.text).items() if name in text}
        return files

    def commit_model(self, files: Files, message: str) -> CommitInfo:
        """Commit a model's files, and delete those that belong to the weights or the card that they replace."""
        existing = self.list_files()
        stale = set()
        if any(map(is_tied_to_weights, files)):
            stale |= set(filter(is_tied_to_weights, existing))
        if CARD_NAME in files:
            stale |= existing & self._plots_of_generated_card()
        return self.commit(files, message, delete=stale - files.keys())

    def _plots_of_generated_card(self) -> set[str]:
        card = self.download(CARD_NAME)
        if card is None or not is_generated_card(card):
            return set()
        return {name for name in PLOTS if name in read_card(card).text}

    def commit(self, files: Files, message: str, delete: Iterable[str] = ()) -> CommitInfo:
        """All changes are one commit, so a failure leaves the repository as it was."""

        def create_commit() -> CommitInfo:
            # The client changes its operations as it uploads, so each attempt needs new ones.
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            deletions = [CommitOperationDelete(name) for name in sorted(delete)]
            return self.api.create_commit(
                self.repo_id,
                [*additions, *deletions],
                commit_message=message,
                revision=self.revision,
                repo_type=self.repo_type,
            )

        return call_hub(f"upload to {self.repo_id}", create_commit)

    def list_files(self) -> set[str]:
        def request() -> set[str]:
            read_info = self.api.space_info if self.repo_type == "space" else self.api.model_info
            info = read_info(self.repo_id, revision=self.revision)
            return {file.rfilename for file in info.siblings or ()}

        return call_hub(f"read {self.repo_id}", request)

    def download(self, name: str) -> Path | None:
        """None if there is no such file."""

        def request() -> Path | None:
            if not self.api.file_exists(self.repo_id, name, revision=self.revision, repo_type=self.repo_type):
                return None
            return Path(self.api.hf_hub_download(self.repo_id, name, revision=self.revision, repo_type=self.repo_type))

        return call_hub(f"read {self.repo_id}", request)
