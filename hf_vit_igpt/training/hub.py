"""Uploading a model's folder to the Hub."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx2
from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCard, ModelCardData, get_token
from huggingface_hub.errors import HfHubHTTPError
from transformers.dynamic_module_utils import get_relative_import_files

from .model_card import CARD_NAME, PICTURES, is_generated, published_card

logger = logging.getLogger(__name__)

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CONFIGS = ("config.json", "preprocessor_config.json", "generation_config.json")


def shared_files(folder: Path) -> list[Path]:
    """A model, its code and its card. Recipes, logs and pickles stay: they hold local paths, and may hold a token."""
    files = [folder / name for name in (*_CONFIGS, CARD_NAME, *PICTURES)]
    files += sorted(file for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name))
    for config in filter(Path.is_file, files[: len(_CONFIGS)]):
        for reference in json.loads(config.read_bytes()).get("auto_map", {}).values():
            module = folder / f"{reference.split('.')[0]}.py"
            files += [module, *map(Path, get_relative_import_files(module))]
    return list(filter(Path.is_file, dict.fromkeys(files)))


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        reason = error.server_message or error.response.reason_phrase
        raise OSError(f"the Hub refused to {action}: {reason} ({error.response.status_code})") from error
    except (httpx2.TransportError, RuntimeError) as error:  # the client raises the latter when a large file fails
        raise OSError(f"could not {action}: {error}") from error


@dataclass(frozen=True)
class Repository:
    repo_id: str
    revision: str | None
    api: HfApi

    @classmethod
    def prepare(
        cls, repo_id: str, private: bool | None, revision: str | None, token: str | None, license: str | None
    ) -> Self:
        """Create the repository and branch, and find out now whatever would refuse an upload later."""
        if not (token or get_token()):
            raise PermissionError("pushing needs a token with write access: run `hf auth login`, or set HF_TOKEN")
        api = HfApi(token=token)
        with _explained(f"write to {repo_id}"):
            if license:
                ModelCard.from_template(
                    ModelCardData(license=license), template_str="---\n{{ card_data }}\n---\n"
                ).validate()
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            api.auth_check(repo_id, write=True)  # `create_repo` accepts a repository that the token may only read
            if private and not api.model_info(repo_id).private:
                raise ValueError(f"{repo_id} exists and is public; make it private first, or choose another name")
            if revision and not revision.startswith("refs/pr/"):
                api.create_branch(repo_id, branch=revision, exist_ok=True)
        return cls(repo_id, revision, api)

    def upload(self, folder: Path, message: str, license: str | None = None) -> CommitInfo:
        """One commit, so that a failure leaves the repository as it was. The folder is only read."""
        contents: dict[str, Any] = {file.relative_to(folder).as_posix(): file for file in shared_files(folder)}
        if card := contents.pop(CARD_NAME, None):
            earlier = self._current_card()
            # A repository made on the website may start with a card that holds only a licence.
            if earlier and is_generated(card) and not is_generated(earlier) and ModelCard.load(earlier).text.strip():
                logger.warning(f"The card of {self.repo_id} is your own, so it stays. Check that it still holds.")
            else:
                contents[CARD_NAME] = published_card(card, self.repo_id, self.revision, license, earlier).encode()
        return self.commit(contents, message)

    def _current_card(self) -> Path | None:
        with _explained(f"read {self.repo_id}"):
            if not self.api.file_exists(self.repo_id, CARD_NAME, revision=self.revision):
                return None
            return Path(self.api.hf_hub_download(self.repo_id, CARD_NAME, revision=self.revision))

    def commit(self, contents: dict[str, Any], message: str) -> CommitInfo:
        operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
        with _explained(f"upload to {self.repo_id}"):
            return self.api.create_commit(self.repo_id, operations, commit_message=message, revision=self.revision)
