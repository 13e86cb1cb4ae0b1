"""A parser whose errors are one line."""

import argparse
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NoReturn

from transformers.hf_argparser import string_to_bool

from ..models.errors import InputError

# A flag that stands alone, or takes true or false as a recipe gives it.
SWITCH: dict[str, Any] = {"type": string_to_bool, "nargs": "?", "const": True}


class UsageError(InputError):
    pass


def suggestion(name: str, known: Iterable[str]) -> str:
    close = get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


class Parser(argparse.ArgumentParser):
    """Flags that are not given stay out of the result, so that defaults live with the functions they belong to."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def read(self, words: list[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].split("=")[0]
            self.error(f"unknown flag {flag}{suggestion(flag, self._option_string_actions)}")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}")
        return vars(values)
