"""Errors for input that cannot be used. Any other exception is a bug of ours."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A path, file, name or value that cannot be used. The message names it, and says what to do."""


class UnusedOptionError(InputError):
    """An option that would do nothing. `cause` names the other option that makes it so, if there is one."""

    def __init__(self, name: str, reason: str, cause: str | None = None) -> None:
        super().__init__(name, reason, cause)  # all of them, so that the error can be sent to another process
        self.name = name
        self.reason = reason
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.name} {self.reason}"


class FileError(OSError, InputError):
    """A file or a server that cannot be read or written."""


class NotFoundError(FileNotFoundError, FileError):
    pass


class ExistsError(FileExistsError, FileError):
    pass


def summarize_keys(keys: Collection[str]) -> str:
    """The first three names of tensors, and how many others there are, for a message."""
    names = sorted(keys)
    summary = ", ".join(names[:3])
    return f"{summary} and {len(names) - 3} more" if len(names) > 3 else summary


@contextmanager
def as_input_error(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Around a library call whose errors of these `kinds` can only come from what the user gave."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        error_class = FileError if isinstance(error, OSError) else InputError
        raise error_class(f"{context}: {error}") from error
