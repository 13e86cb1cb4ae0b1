"""A Gradio Space that runs the demo page. It carries the model and this package, which is not on PyPI."""

import re
from importlib.metadata import requires
from pathlib import Path

from huggingface_hub import CardData, RepoCard
from huggingface_hub.errors import HfHubHTTPError

from ..models.errors import FileError, InputError
from ..outputs.ownership import CARD_NAME
from .card_publishing import read_card
from .shared_files import Files, in_folder
from .uploading import Repository, call_hub

_PACKAGE = Path(__file__).parents[1]
_MODEL_FOLDER = "model"
_APP_NAME = "app.py"
_APP_SIGNATURE = "# Written by hf-vit-igpt, which rewrites this file unless this line is removed."
_APP = """
import os
from pathlib import Path

from hf_vit_igpt.serve.running import serve

host = os.environ.get("GRADIO_SERVER_NAME", "0.0.0.0" if "SPACE_ID" in os.environ else "127.0.0.1")
port = int(os.environ.get("GRADIO_SERVER_PORT", 7860))
for address in serve(str(Path(__file__).parent / "model"), name={name!r}, host=host, port=port):
    print("Serving at", address["url"], flush=True)
"""
_FILES_OF_A_NEW_SPACE = {".gitattributes", CARD_NAME}
_PAYMENT_REQUIRED = 402


def upload_space(model: Repository, model_files: Files, message: str) -> str:
    """Create or update the Space that has the model's name, and return its address."""
    space = Repository(api=model.api, repo_id=model.repo_id, repo_type="space")
    call_hub(f"write to the Space {space.repo_id}", lambda: _create_space(space))
    existing = space.list_files()
    card = _current_card(space)
    _check_is_ours(space, existing, card)

    requirements = _requirements()
    files: Files = {
        CARD_NAME: _space_card(card, space, requirements).encode(),
        _APP_NAME: (_APP_SIGNATURE + _APP.format(name=model.repo_id)).encode(),
        "requirements.txt": requirements.encode(),
        **in_folder(_PACKAGE.name, _package_files()),
        **in_folder(_MODEL_FOLDER, model_files),
    }
    replaced = {name for name in existing if name.startswith((f"{_PACKAGE.name}/", f"{_MODEL_FOLDER}/"))}
    space.commit(files, message, delete=replaced - files.keys())
    return f"{space.api.endpoint}/spaces/{space.repo_id}"


def _create_space(space: Repository) -> None:
    """Anyone may download the files of a public Space, so that of a private or gated model must be private."""
    model_info = space.api.model_info(space.repo_id)
    is_restricted = bool(model_info.private or model_info.gated)
    try:
        space.api.create_repo(
            space.repo_id, repo_type="space", space_sdk="gradio", private=is_restricted or None, exist_ok=True
        )
    except HfHubHTTPError as error:
        if error.response.status_code != _PAYMENT_REQUIRED:
            raise
        raise FileError(
            "the Hub creates a Gradio Space only for a paid plan: PRO for a user, and Team or Enterprise for an "
            "organization. `hf-vit-igpt serve` runs the same page on your own machine"
        ) from error
    space_info = space.api.space_info(space.repo_id)
    if space_info.sdk not in (None, "gradio"):
        raise InputError(f"{space.repo_id} is a {space_info.sdk} Space of your own, which this would replace")
    if is_restricted and not space_info.private:
        access = "private" if model_info.private else "gated"
        raise InputError(
            f"the Space {space.repo_id} is public, and would give anyone the {access} model's weights; make it private"
        )


def _current_card(space: Repository) -> RepoCard:
    file = space.download(CARD_NAME)
    if file is None:
        return RepoCard(f"---\n{{}}\n---\n\nA demo of the model `{space.repo_id}`.\n")
    return read_card(file)


def _check_is_ours(space: Repository, existing: set[str], card: RepoCard) -> None:
    """Refuse any Space but an empty one, or one that runs the app of an earlier push."""
    app = space.download(_APP_NAME)
    if app is None:
        holds_other_work = not existing <= _FILES_OF_A_NEW_SPACE
    else:
        holds_other_work = _APP_SIGNATURE.encode() not in app.read_bytes()
    runs_other_app = card.data.get("sdk", "gradio") != "gradio" or card.data.get("app_file", _APP_NAME) != _APP_NAME
    if holds_other_work or runs_other_app:
        raise InputError(f"the Space {space.repo_id} has an app or files of your own, which this would replace")


def _requirements() -> str:
    """This package's dependencies, with those of its `serve` extra."""
    lines = []
    for requirement in requires("hf-vit-igpt") or ():
        package, _, marker = requirement.partition(";")
        if not marker or '"serve"' in marker:
            lines.append(f"{package.strip()}\n")
    return "".join(lines)


def _space_card(current: RepoCard, space: Repository, requirements: str) -> str:
    """The current card, with the settings that the app needs. Its text and its other metadata stay."""
    (gradio_version,) = re.findall(r"^gradio.*>=([\d.]+)", requirements, re.MULTILINE)
    defaults = {"title": space.name, "models": [space.repo_id]}
    needed = {"sdk": "gradio", "sdk_version": gradio_version, "python_version": "3.11", "app_file": _APP_NAME}
    metadata = CardData(**defaults | current.data.to_dict() | needed)
    return f"---\n{metadata.to_yaml()}\n---\n{current.text}"


def _package_files() -> Files:
    files = [file for file in sorted(_PACKAGE.rglob("*")) if file.suffix in (".py", ".html", ".css", ".js")]
    return {file.relative_to(_PACKAGE).as_posix(): file for file in files}
