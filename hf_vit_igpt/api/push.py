"""`push`: a model to the Hub."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import RepoCard
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..global_state import restore_global_state
from ..hub.card_publishing import is_users_card, publish_card, read_shareable_card, regenerate_card, set_title
from ..hub.loading import read_config
from ..hub.model_card import card_text
from ..hub.shared_files import Files, model_files, validation_record
from ..hub.space import upload_space
from ..hub.uploading import Repository, suggest_retry_command
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, NotFoundError
from ..outputs.files import explain_write_errors, write
from ..outputs.ownership import CARD_NAME, holds_own_model, is_blank_card
from ..tasks import task_of
from ..tasks.base.task import card_facts
from ..tasks.loading import LoadedModel, ModelSource, as_saved_model, is_named, load_model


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
        space: Then create a Gradio Space of the same name, which runs the page of `hf-vit-igpt serve`.
    """
    source = getattr(model, "output_dir", None) or model
    with ExitStack() as stack:
        folder = Path(stack.enter_context(as_saved_model(source, processor)))
        if not folder.is_dir():
            raise NotFoundError(f"{model} is not a folder; push takes a saved model")
        loaded = load_model(folder, device="cpu")  # a model that does not load is not shared
        if space:
            loaded.trained_task()  # the page has nothing to show for a backbone
        staging = Path(stack.enter_context(TemporaryDirectory()))
        files = _save_again(loaded, folder, staging) | validation_record(folder)

        with ExitStack() as retry:
            if is_named(source):  # any other folder is temporary
                flags: dict[str, Any] = {"license": license, "private": private, "space": space}
                retry.enter_context(suggest_retry_command(folder, repo_id, revision, **flags))
            repository = Repository.prepare(repo_id, private, revision, token, license)
            card = _card_to_push(loaded, folder, repository.name)
            files |= repository.card_files(card, folder, license)
            commit = repository.commit_model(files, commit_message)

        result = {
            "repo_id": repository.repo_id,
            "revision": revision or "main",
            "commit": commit.oid,
            "url": commit.commit_url,
        }
        if space:
            try:
                result["space_url"] = upload_space(repository, files, commit_message)
            except InputError as error:
                raise type(error)(
                    f"the model was uploaded ({commit.commit_url}), but not its Space: {error}"
                ) from error
    return result


def _save_again(loaded: LoadedModel, folder: Path, staging: Path) -> Files:
    """The model's files as they are saved today, since loading drops what an older config should not have held.

    A stock model of transformers, or one of a user's subclass, would become another model, so it goes as it is.
    """
    model_class = type(loaded.model)
    architectures = read_config(str(folder)).get("architectures") or ()
    if model_class.__name__ not in architectures:
        files = model_files(folder)
        if SAFE_WEIGHTS_NAME not in files and SAFE_WEIGHTS_INDEX_NAME not in files:
            raise InputError(f"{folder} has only pickled weights; run `hf-vit-igpt convert --to native` on it first")
        return files
    model = model_class.from_pretrained(folder)  # in the file's own precision, unlike `loaded.model`
    with explain_write_errors(staging):
        model.save_pretrained(staging)
        loaded.processor.save_pretrained(staging)
    return model_files(staging)


def _card_to_push(loaded: LoadedModel, folder: Path, title: str) -> RepoCard | None:
    card = read_shareable_card(folder)
    if card is not None:
        set_title(card, title)
    elif holds_own_model(folder):
        card = regenerate_card(folder, loaded.model, loaded.processor, card_facts(loaded.task, title))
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
        facts = card_facts(task_of(part), repo_id.rpartition("/")[2])
        card = RepoCard(card_text(part, None, facts))
        text = publish_card(card, file, repo_id, revision, license=None)
        assert text is not None
        write(file, text)
