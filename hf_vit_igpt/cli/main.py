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
import torch

from .. import __version__
from ..distributed import is_main_process, world_size
from ..global_state import restore_global_state
from ..hardware import COMMAND_STARTED
from ..models.errors import FileError, InputError
from .commands import COMMANDS
from .parsing import HelpRequested, UsageError, suggestion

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


def _discard_output(stream: TextIO) -> None:
    """Otherwise Python would try to write what the stream still holds as it exits, and fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _print_result(text: str, results: TextIO) -> None:
    try:
        print(text, file=results, flush=True)
    except OSError as error:
        _discard_output(results)
        if isinstance(error, BrokenPipeError):
            raise
        raise FileError(f"could not write to standard output: {error.strerror}") from error


def _run(name: str, words: list[str], results: TextIO) -> int:
    if name in ("-h", "--help", "--version"):
        _print_result(__version__ if name == "--version" else _overview(), results)
        return 0
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name}{suggestion(name, COMMANDS) or '; see hf-vit-igpt --help'}")
    if world_size() > 1 and name != "train":
        raise UsageError(f"only train runs in several processes; start {name} by itself")
    with redirect_stdout(sys.stderr):  # some libraries print
        try:
            result = COMMANDS[name].run(name, words)
        except HelpRequested as request:
            _print_result(str(request).rstrip(), results)
            raise SystemExit(0) from None
        failed = False
        for record in _as_records(result):
            _print_result(json.dumps(record), results)
            if "error" in record:
                print(f"error: {record['error']}", file=sys.stderr)
                failed = True
    return int(failed)


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, PyTorch raises a plain RuntimeError."""
    is_from_cpu_allocator = "can't allocate memory" in str(error) or "size calculation overflowed" in str(error)
    return is_from_cpu_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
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
        return 1
    except InputError as error:
        if os.environ.get("HF_VIT_IGPT_DEBUG"):
            raise
        # Only a refusal's commands get lines of their own, so that they can be copied.
        print(
            "error:", str(error) if "\n  hf-vit-igpt " in str(error) else " ".join(str(error).split()), file=sys.stderr
        )
        return 2 if isinstance(error, UsageError) else 1
    except (MemoryError, RuntimeError) as error:
        if os.environ.get("HF_VIT_IGPT_DEBUG") or not _is_out_of_memory(error):
            raise
        print("error: out of memory; lower the batch size, the number of images or the model's size", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
