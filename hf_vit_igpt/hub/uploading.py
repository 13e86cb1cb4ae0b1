"""Uploading a model's folder to the Hub."""

import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCard, ModelCardData, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import get_session, hf_raise_for_status, httpx

from ..models.auto import SOURCE_FIELDS
from ..models.base_config import LOCAL_PATH
from ..models.errors import FileError, InputError, as_input_error
from ..models.remote_code import CONFIG_FILES, WEIGHT_FILES, is_hub_id, read_json, saved_code
from ..outputs.ownership import CARD_NAME, CARD_SIGNATURE, SPLIT_NAME, is_generated_card
from .model_card import PLOTS, published_card
from .space import APP_NAME, APP_SIGNATURE

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_TRANSIENT = (429, 500, 502, 503, 504)
_WAITS = (1, 2, 4)  # seconds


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


def _asked(action: str, request: Callable[[], Answer]) -> Answer:
    """The answer to a request that may be repeated, as it is while the Hub is busy or down."""
    for wait in (*_WAITS, None):
        try:
            return request()
        except HfHubHTTPError as error:
            status, reason = error.response.status_code, error.server_message or error.response.reason_phrase
            if wait is None or status not in _TRANSIENT:
                raise FileError(f"the Hub refused to {action}: {reason} ({status})") from error
        except json.JSONDecodeError as error:  # the client reads a gateway's error page as its card check's result
            if wait is None:
                raise FileError(f"could not {action}: the Hub answered with an error page, and may be down") from error
        except (httpx.TransportError, RuntimeError) as error:  # the client raises the latter when a large file fails
            raise FileError(f"could not {action}: {error}") from error
        except InputError:
            raise
        except ValueError as error:  # a name, a licence or a card that the client refuses
            raise InputError(f"could not {action}: {error}") from error
        time.sleep(wait)
    raise AssertionError


def _check_license(api: HfApi, license: str) -> None:
    """`ModelCard.validate` does this too, but in some releases asks the public Hub whatever the endpoint."""
    card = {"repoType": "model", "content": f"---\n{ModelCardData(license=license).to_yaml()}\n---\n"}
    reply = get_session().post(f"{api.endpoint}/api/validate-yaml", json=card, headers={"Accept": "text/plain"})
    if reply.status_code == 400:
        raise ValueError(reply.text)
    hf_raise_for_status(reply)


@contextmanager
def suggest_retry_command(
    folder: str | os.PathLike, repo_id: str, revision: str | None, **flags: Any
) -> Iterator[None]:
    """Around the upload of a saved model."""
    try:
        yield
    except InputError as error:
        words = ["hf-vit-igpt", "push", str(folder), repo_id]
        for name, value in ({"revision": revision} | flags).items():
            words += [] if not value else [f"--{name}"] if value is True else [f"--{name}", value]
        raise type(error)(f"{error}. The model is saved in {folder}; try again with `{shlex.join(words)}`") from error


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

        def create() -> str:
            if license:
                _check_license(api, license)
            name = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            api.auth_check(name, write=True)  # `create_repo` accepts a repository that the token may only read
            if private and not api.model_info(name).private:
                raise InputError(f"{name} exists and is public; make it private first, or choose another name")
            if revision and not revision.startswith("refs/pr/"):
                api.create_branch(name, branch=revision, exist_ok=True)
            return name

        return cls(_asked(f"write to {repo_id}", create), revision, api)

    def upload(self, folder: Path, message: str) -> CommitInfo:
        """One commit, so that a failure leaves the repository as it was."""
        with suggest_retry_command(folder, self.repo_id, self.revision):
            return self.commit(self.contents(folder, None, ""), message)

    def contents(self, folder: Path, license: str | None, card: str) -> dict[str, Path | bytes]:
        """What a model's folder shares. `card` serves a folder that has none."""
        contents: dict[str, Path | bytes] = {file.name: file for file in shared_files(folder)}
        if (folder / CARD_NAME).exists():
            with as_input_error(f"cannot read {folder / CARD_NAME}", OSError, ValueError):
                card = (folder / CARD_NAME).read_text(encoding="utf-8-sig")
        contents |= {name: folder / name for name in PLOTS if name in card and (folder / name).is_file()}
        if paths := _local_paths(config := read_json(folder / "config.json")):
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
        if not _asked(f"read {self.repo_id}", partial(self.api.file_exists, self.repo_id, name, **place)):
            return None
        return Path(_asked(f"read {self.repo_id}", partial(self.api.hf_hub_download, self.repo_id, name, **place)))

    def space(self) -> Self:
        """Create the Space of the same name. It will hold the weights, so it is private if the model is."""

        def create() -> None:
            private = self.api.model_info(self.repo_id).private
            self.api.create_repo(self.repo_id, repo_type="space", space_sdk="gradio", private=private, exist_ok=True)
            if private and not self.api.space_info(self.repo_id).private:
                raise InputError(f"the Space {self.repo_id} is public, and would show the private model's weights")

        _asked(f"write to the Space {self.repo_id}", create)
        space = replace(self, revision=None, repo_type="space")
        if (app := space._current(APP_NAME)) and APP_SIGNATURE.encode() not in app.read_bytes():
            raise InputError(f"the Space {self.repo_id} has an {APP_NAME} of your own, which this would replace")
        return space

    def commit(self, contents: dict[str, Any], message: str) -> CommitInfo:
        def upload() -> CommitInfo:
            operations = [CommitOperationAdd(name, content) for name, content in contents.items()]  # each serves once
            place: dict[str, Any] = {"revision": self.revision, "repo_type": self.repo_type}
            return self.api.create_commit(self.repo_id, operations, commit_message=message, **place)

        return _asked(f"upload to {self.repo_id}", upload)
