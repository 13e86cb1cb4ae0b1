"""The user's mistakes. Any other exception is a bug of ours."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A path, file, name or value that cannot be used. The message names it, and says what to do."""


class FileError(OSError, InputError):
    """A file or a server that cannot be read or written."""


class NotFoundError(FileNotFoundError, FileError):
    pass


class ExistsError(FileExistsError, FileError):
    pass


@contextmanager
def as_input_error(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Around a library call whose errors of these `kinds` can only come from what the user gave."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise (FileError if isinstance(error, OSError) else InputError)(f"{context}: {error}") from error
