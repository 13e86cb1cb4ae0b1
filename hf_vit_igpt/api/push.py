"""`push`: a model to the Hub."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..global_state import restore_global_state
from ..hub.shared_files import resaved_model_files, validation_record
from ..hub.space import upload_space
from ..hub.uploading import Repository, suggest_retry_command
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, NotFoundError
from ..ranges import checks_arguments
from ..tasks.cards import card_to_push
from ..tasks.loading import ModelSource, as_saved_model, is_named, load_model


@checks_arguments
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
        files = resaved_model_files(loaded.model, loaded.processor, folder, staging) | validation_record(folder)

        with ExitStack() as retry:
            if is_named(source):  # any other folder is temporary
                flags: dict[str, Any] = {"license": license, "private": private, "space": space}
                retry.enter_context(suggest_retry_command(folder, repo_id, revision, **flags))
            repository = Repository.prepare(repo_id, private, revision, token, license)
            card = card_to_push(loaded, folder, repository.name)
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
