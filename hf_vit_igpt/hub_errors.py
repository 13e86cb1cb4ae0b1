"""Saying why the Hugging Face Hub did not give a model or a dataset."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, is_offline_mode
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import httpx

from .models.errors import FileError, InputError, NotFoundError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@contextmanager
def explain_hub_errors(name: str, repo_type: str = "model") -> Iterator[None]:
    """Around a call that may download `name`: turn a failure of the Hub into an `InputError` that gives the cause.

    The libraries wrap the Hub's answer in errors of their own, whose text can mislead: they report a refused token as
    a lost connection, for example. So the chain of causes is searched. Any other error passes through unchanged.
    """
    try:
        yield
    except InputError:
        raise
    except (OSError, httpx.HTTPError) as error:
        cause: BaseException | None = error
        while cause is not None:
            explained = _explain(cause, name, repo_type)
            if explained is not None:
                raise explained from error
            cause = cause.__cause__
        raise


def _explain(error: BaseException, name: str, repo_type: str) -> InputError | None:
    if isinstance(error, GatedRepoError):
        repo_id = name.partition("@")[0]
        page = f"{constants.ENDPOINT}/{constants.REPO_TYPES_URL_PREFIXES.get(repo_type, '')}{repo_id}"
        return FileError(f"{repo_id} is a gated {repo_type}: ask for access at {page}, and then {_LOG_IN}")
    if isinstance(error, RevisionNotFoundError):
        return NotFoundError(f"cannot load {name}: the repository has no such branch, tag or commit")
    if isinstance(error, RepositoryNotFoundError):
        return NotFoundError(
            f"{name} is no local path, and the Hub has no {repo_type} of that name. If it is private, {_LOG_IN}"
        )
    if isinstance(error, HfHubHTTPError) and not isinstance(error, RemoteEntryNotFoundError):
        status = error.response.status_code
        reason = error.server_message or error.response.reason_phrase
        if status in (401, 403):
            return FileError(
                f"cannot load {name}: the Hub refused the token: {reason} ({status}). For a new one, {_LOG_IN}"
            )
        return FileError(f"cannot load {name}: the Hub answered: {reason} ({status})")
    if isinstance(error, OfflineModeIsEnabled | LocalEntryNotFoundError) and is_offline_mode():
        return NotFoundError(f"{name} is no local path and is not in the cache, and HF_HUB_OFFLINE forbids a download")
    if isinstance(error, httpx.TransportError):
        return FileError(
            f"{name} is no local path, and there is no connection to the Hub at {constants.ENDPOINT}: {error}. "
            "Check the network"
        )
    return None
