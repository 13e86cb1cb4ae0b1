"""`push`: a saved model to the Hub."""

import os
from pathlib import Path
from typing import Any

from ..training.hub import Repository
from ..training.model_card import CARD_NAME, RunFacts, write_card
from ..training.task import task_of
from .opening import open_as_saved


def push(
    model: str | os.PathLike,
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    license: str | None = None,
    commit_message: str = "Upload the model",
) -> dict[str, Any]:
    """Upload the weights, config, processor, code and card in one commit. A folder without a card gets one first."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"{model} is not a folder; push takes a saved model")
    network, processor = open_as_saved(folder)  # what does not open here should not be shared
    repository = Repository.prepare(repo_id, private, revision, None, license)
    is_ours = "auto_map" in (folder / "config.json").read_text(encoding="utf-8")
    if is_ours and (task := task_of(type(network))) and not (folder / CARD_NAME).exists():
        write_card(folder, task, network, processor, RunFacts(repository.repo_id.split("/")[-1], license=license))
    commit = repository.upload(folder, commit_message, license)
    return {
        "repo_id": repository.repo_id,
        "revision": revision or "main",
        "commit": commit.oid,
        "url": commit.commit_url,
    }
