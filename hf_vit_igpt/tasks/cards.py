"""The card with which a model is pushed. Its example and its metadata depend on the model's task."""

from pathlib import Path

from huggingface_hub import RepoCard

from ..hub.card_publishing import is_users_card, publish_card, read_shareable_card, regenerate_card, set_title
from ..hub.model_card import card_text
from ..models.base_model import VisionPreTrainedModel
from ..outputs.files import write
from ..outputs.ownership import CARD_NAME, holds_own_model, is_blank_card
from . import task_of
from .base.task import card_facts
from .loading import LoadedModel


def card_to_push(loaded: LoadedModel, folder: Path, title: str) -> RepoCard | None:
    """The folder's card if it is fit to publish, or else a new one. A stock model of transformers gets no new one."""
    card = read_shareable_card(folder)
    if card is not None:
        set_title(card, title)
    elif holds_own_model(folder):
        card = regenerate_card(
            folder, loaded.model, loaded.processor, card_facts(loaded.task, loaded.model.config, title)
        )
    return card


def prepare_upload(part: object, folder: Path, repo_id: str, revision: str | None) -> None:
    """Called by the `push_to_hub` of a model, config or processor, before it uploads `folder`.

    transformers has put the repository's card there, or else a blank one. A model gets a real card in place of a blank
    or generated one, and the others upload no blank one.
    """
    file = folder / CARD_NAME
    if not isinstance(part, VisionPreTrainedModel):
        if is_blank_card(file):
            file.unlink()
    elif file.exists() and not is_users_card(file):
        facts = card_facts(task_of(part), part.config, repo_id.rpartition("/")[2])
        card = RepoCard(card_text(part, None, facts))
        text = publish_card(card, file, repo_id, revision, license=None)
        assert text is not None
        write(file, text)
