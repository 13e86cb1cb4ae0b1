"""The entry point: results go to standard output as JSON, and everything else to standard error."""

import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

import PIL.Image
import psutil

from .. import __version__
from ..global_state import restore_global_state
from ..hardware import COMMAND_STARTED
from ..models.errors import InputError
from ..training.processes import is_first_process, num_processes_launched
from .commands import COMMANDS
from .parsing import UsageError, suggestion

_MAX_PIXELS = 300_000_000


def _overview() -> str:
    lines = [f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: hf-vit-igpt COMMAND [--help]", "", *lines])


def _run(name: str, words: list[str], results: TextIO) -> int:
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name}{suggestion(name, COMMANDS) or '; see hf-vit-igpt --help'}")
    if num_processes_launched() > 1 and name != "train":
        raise UsageError(f"only train runs in several processes; start {name} by itself")
    wants_help = bool({"-h", "--help", "--help_all"} & set(words))
    with redirect_stdout(results if wants_help else sys.stderr):  # some libraries print
        result = COMMANDS[name].run(name, words)
        result = result.to_dict() if hasattr(result, "to_dict") else result
        failed = False
        for record in [result] if isinstance(result, dict) else result:
            record = record.to_dict() if hasattr(record, "to_dict") else record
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
    logger, handler = logging.getLogger("hf_vit_igpt"), logging.StreamHandler()
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    logger.addHandler(handler)
    if argv is None:
        COMMAND_STARTED.set(time.monotonic() - (time.time() - psutil.Process().create_time()))
    try:
        with restore_global_state():
            return _run(name, words, sys.stdout)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        if os.environ.get("HF_VIT_IGPT_DEBUG"):
            raise
        print("error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
