"""The entry point: results go to standard output as JSON, and everything else to standard error."""

import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, TextIO

import PIL.Image
import psutil

from .. import __version__
from ..distributed import is_main_process, world_size
from ..global_state import restore_global_state
from ..hardware import COMMAND_STARTED
from ..models.errors import InputError
from .commands import COMMANDS
from .parsing import UsageError, suggestion

_MAX_PIXELS = 300_000_000


def _overview() -> str:
    lines = [f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: hf-vit-igpt COMMAND [--help]", "", *lines])


def _as_records(result: Any) -> Iterator[dict[str, Any]]:
    """A command returns one result or several, and each is a dict or has `to_dict`."""
    if hasattr(result, "to_dict"):
        yield result.to_dict()
    elif isinstance(result, dict):
        yield result
    else:
        for item in result:
            yield from _as_records(item)


def _run(name: str, words: list[str], results: TextIO) -> int:
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name}{suggestion(name, COMMANDS) or '; see hf-vit-igpt --help'}")
    if world_size() > 1 and name != "train":
        raise UsageError(f"only train runs in several processes; start {name} by itself")
    wants_help = bool({"-h", "--help", "--help_all"} & set(words))
    with redirect_stdout(results if wants_help else sys.stderr):  # some libraries print
        result = COMMANDS[name].run(name, words)
        failed = False
        for record in _as_records(result):
            print(json.dumps(record), file=results, flush=True)
            if "error" in record:
                print(f"error: {record['error']}", file=sys.stderr)
                failed = True
    return int(failed)


def main(argv: Sequence[str] | None = None) -> int:
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return 0
    # Pillow refuses twice this, and by default stops short of a phone's 200 megapixels.
    PIL.Image.MAX_IMAGE_PIXELS = _MAX_PIXELS // 2
    warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
    logger = logging.getLogger("hf_vit_igpt")
    handler = logging.StreamHandler()
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    if argv is None:
        process_age = time.time() - psutil.Process().create_time()
        COMMAND_STARTED.set(time.monotonic() - process_age)
    try:
        with restore_global_state():
            return _run(name, words, sys.stdout)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        if os.environ.get("HF_VIT_IGPT_DEBUG"):
            raise
        # Only a refusal's commands get lines of their own, so that they can be copied.
        print(
            "error:", str(error) if "\n  hf-vit-igpt " in str(error) else " ".join(str(error).split()), file=sys.stderr
        )
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
