"""Uploading a model's folder to the Hub."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import httpx2
import yaml
from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCard, ModelCardData, get_token
from huggingface_hub.errors import HfHubHTTPError

from ..models.auto import SOURCE_FIELDS
from ..models.base_config import LOCAL_PATH
from ..models.errors import FileError, InputError, as_input_error
from ..models.remote_code import CONFIG_FILES, WEIGHT_FILES, is_hub_id, read_record, saved_code
from ..outputs.ownership import CARD_NAME, CARD_SIGNATURE, SPLIT_NAME, is_generated_card
from .model_card import PLOTS, published_card
from .space import APP_NAME, APP_SIGNATURE

logger = logging.getLogger(__name__)


class NoTokenError(PermissionError, FileError):
    pass


def shared_files(folder: Path) -> list[Path]:
    """A model and its code. Recipes, logs and pickles stay: they hold local paths, and may hold a token."""
    weights = sorted(file for file in folder.iterdir() if WEIGHT_FILES.fullmatch(file.name))
    return list(
        filter(Path.is_file, [*(folder / name for name in (*CONFIG_FILES, SPLIT_NAME)), *weights, *saved_code(folder)])
    )


def is_users_card(file: Path) -> bool:
    """A repository made on the website may start with a card that holds only a licence."""
    return not is_generated_card(file) and bool(ModelCard.load(file).text.strip())


def _local_paths(config: dict[str, Any]) -> dict[str, str]:
    """Those that a config of the first release may hold."""
    sources = {name: config.get(name) for name in SOURCE_FIELDS}
    return {name: path for name, path in sources.items() if path and not is_hub_id(path.partition("@")[0])}


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        with as_input_error(f"could not {action}", ValueError):  # a name, a licence or a card that the client refuses
            yield
    except HfHubHTTPError as error:
        reason = error.server_message or error.response.reason_phrase
        raise FileError(f"the Hub refused to {action}: {reason} ({error.response.status_code})") from error
    except (httpx2.TransportError, RuntimeError) as error:  # the client raises the latter when a large file fails
        raise FileError(f"could not {action}: {error}") from error


@dataclass(frozen=True)
class Repository:
    repo_id: str
    revision: str | None
    api: HfApi
    repo_type: str | None = None

    @classmethod
    def prepare(
        cls, repo_id: str, private: bool | None, revision: str | None, token: str | None, license: str | None
    ) -> Self:
        """Create the repository and branch, and find out now whatever would refuse an upload later."""
        if not (token or get_token()):
            raise NoTokenError("pushing needs a token with write access: run `hf auth login`, or set HF_TOKEN")
        api = HfApi(token=token)
        with _explained(f"write to {repo_id}"):
            if license:
                ModelCard.from_template(
                    ModelCardData(license=license), template_str="---\n{{ card_data }}\n---\n"
                ).validate()
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            api.auth_check(repo_id, write=True)  # `create_repo` accepts a repository that the token may only read
            if private and not api.model_info(repo_id).private:
                raise InputError(f"{repo_id} exists and is public; make it private first, or choose another name")
            if revision and not revision.startswith("refs/pr/"):
                api.create_branch(repo_id, branch=revision, exist_ok=True)
        return cls(repo_id, revision, api)

    def upload(self, folder: Path, message: str, license: str | None = None, card: str = "") -> CommitInfo:
        """One commit, so that a failure leaves the repository as it was."""
        return self.commit(self.contents(folder, license, card), message)

    def contents(self, folder: Path, license: str | None, card: str) -> dict[str, Path | bytes]:
        """What a model's folder shares. `card` serves a folder that has none."""
        contents: dict[str, Path | bytes] = {file.name: file for file in shared_files(folder)}
        if (folder / CARD_NAME).exists():
            with as_input_error(f"cannot read {folder / CARD_NAME}", OSError, ValueError):
                card = (folder / CARD_NAME).read_text(encoding="utf-8-sig")
        contents |= {name: folder / name for name in PLOTS if name in card and (folder / name).is_file()}
        if paths := _local_paths(config := read_record(folder / "config.json")):
            contents["config.json"] = json.dumps(config | dict.fromkeys(paths, LOCAL_PATH), indent=2).encode()
            for name, path in paths.items():
                card = card.replace(f"--{name} {shlex.quote(path)}", f"--{name} {name.upper()}")
        earlier = self._current(CARD_NAME) if card else None
        if earlier and CARD_SIGNATURE in card and is_users_card(earlier):
            logger.warning(f"The card of {self.repo_id} is your own, so it stays. Check that it still holds.")
        elif card:
            with as_input_error(f"cannot read {folder / CARD_NAME}", ValueError, yaml.YAMLError):
                contents[CARD_NAME] = published_card(card, self.repo_id, self.revision, license, earlier).encode()
        return contents

    def _current(self, name: str) -> Path | None:
        place: dict[str, Any] = {"revision": self.revision, "repo_type": self.repo_type}
        with _explained(f"read {self.repo_id}"):
            if not self.api.file_exists(self.repo_id, name, **place):
                return None
            return Path(self.api.hf_hub_download(self.repo_id, name, **place))

    def space(self) -> Self:
        """Create the Space of the same name. It will hold the weights, so it is private if the model is."""
        with _explained(f"write to the Space {self.repo_id}"):
            private = self.api.model_info(self.repo_id).private
            self.api.create_repo(self.repo_id, repo_type="space", space_sdk="gradio", private=private, exist_ok=True)
            if private and not self.api.space_info(self.repo_id).private:
                raise InputError(f"the Space {self.repo_id} is public, and would show the private model's weights")
        space = replace(self, revision=None, repo_type="space")
        if (app := space._current(APP_NAME)) and APP_SIGNATURE.encode() not in app.read_bytes():
            raise InputError(f"the Space {self.repo_id} has an {APP_NAME} of your own, which this would replace")
        return space

    def commit(self, contents: dict[str, Any], message: str) -> CommitInfo:
        operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
        with _explained(f"upload to {self.repo_id}"):
            return self.api.create_commit(
                self.repo_id, operations, commit_message=message, revision=self.revision, repo_type=self.repo_type
            )
