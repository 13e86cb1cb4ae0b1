"""`push`: a model to the Hub."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from ..global_state import restore_global_state
from ..hub.model_card import card_text, published_card
from ..hub.space import space_files
from ..hub.uploading import Repository, is_users_card, suggest_retry_command
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import NotFoundError
from ..outputs.files import write
from ..outputs.ownership import CARD_NAME, holds_own_model, is_blank_card
from ..tasks import task_of
from ..tasks.task import card_facts
from .loading import ModelSource, as_saved_model, is_named, load_model


@restore_global_state()
def push(
    model: ModelSource,
    repo_id: str,
    *,
    processor: VisionImageProcessor | None = None,
    private: bool | None = None,
    revision: str | None = None,
    license: str | None = None,
    commit_message: str = "Upload the model",
    token: str | None = None,
    space: bool = False,
) -> dict[str, Any]:
    """Upload the weights, config, processor, code and card in one commit.

    Args:
        model: A folder, a `Run`, or a model in memory with its `processor`. One without a card gets one.
        repo_id: `owner/name`. The repository is created if need be.
        revision: The branch.
        license: For the card, such as `"apache-2.0"`.
        token: By default that of `hf auth login` or `HF_TOKEN`.
        space: Also create a Gradio Space of the same name, which runs the page of `hf-vit-igpt serve`.
    """
    with as_saved_model(saved := getattr(model, "output_dir", None) or model, processor) as source:
        if not Path(source).is_dir():
            raise NotFoundError(f"{model} is not a folder; push takes a saved model")
        network, processor, task = loaded = load_model(source, device="cpu")  # what does not load is not shared
        if space:
            loaded.trained_task()
        retry = suggest_retry_command(source, repo_id, revision, license=license, private=private, space=space)
        with retry if is_named(saved) else nullcontext():  # any other folder is temporary
            repository = Repository.prepare(repo_id, private, revision, token, license)
            demo = repository.space() if space else None
            facts = card_facts(task, repository.repo_id.split("/")[-1])
            card = card_text(network, processor, facts) if holds_own_model(Path(source)) else ""
            commit = repository.commit(contents := repository.contents(Path(source), license, card), commit_message)
            if demo:
                demo.commit(space_files(repository.repo_id, contents), commit_message)
    return {
        "repo_id": repository.repo_id,
        "revision": revision or "main",
        "commit": commit.oid,
        "url": commit.commit_url,
    } | ({"space_url": f"{repository.api.endpoint}/spaces/{repository.repo_id}"} if space else {})


def prepare_upload(part: object, folder: Path, repo_id: str, revision: str | None) -> None:
    """A model's own `push_to_hub` gets a real card in place of transformers' blank one; a processor's leaves it be."""
    file = folder / CARD_NAME
    if not isinstance(part, VisionPreTrainedModel):
        if is_blank_card(file):
            file.unlink()
    elif file.exists() and not is_users_card(file):
        facts = card_facts(task_of(part), repo_id.split("/")[-1], tags=ModelCard.load(file).data.get("tags") or ())
        write(file, published_card(card_text(part, None, facts), repo_id, revision, None, file))
