"""Messages for the person who runs a command."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from .distributed import is_main_process

T = TypeVar("T")

HOUR = 3600
_SCORE_NAMES = {"mae": "mean absolute error"}
_SECONDS_TO_MEASURE = 5
_MIN_SECONDS_TO_ANNOUNCE = 30  # for one pass over the images


def print_status(text: str) -> None:
    """Print a line to standard error, above any progress bar. Of several processes, only the main one prints."""
    if is_main_process():
        tqdm.write(text, sys.stderr)


def format_number(value: float) -> str:
    """Three decimals, except at the very small and very large scales that a regression's units may have."""
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.3f}"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.1f}"
    return f"{value:.3g}"


def format_score(name: str, value: float) -> str:
    words = _SCORE_NAMES.get(name, name.replace("_", " "))
    return f"{words} {format_number(value)}"


def format_duration(seconds: float) -> str:
    """An estimate, with no more precision than it deserves."""
    if seconds < 50:
        return "under a minute"
    if seconds < 90:
        return "about a minute"
    if seconds < 1.5 * HOUR:
        return f"about {seconds / 60:.0f} minutes"
    if seconds < 48 * HOUR:
        return f"about {seconds / HOUR:.1f} hours"
    return f"about {seconds / (24 * HOUR):,.0f} days"


def announce_long_pass(batches: Iterable[T], num_batches: int, title: str) -> Iterator[T]:
    """Yield the batches, and say early how long they will take. A log file shows no progress bar that would."""
    started = None
    is_measured = False
    for num_done, batch in enumerate(batches):
        yield batch
        now = time.monotonic()
        if started is None:  # the first batch also pays for starting workers and warming up
            started = now
        elif not is_measured and now - started >= _SECONDS_TO_MEASURE:
            is_measured = True
            _announce_pass(title, (now - started) / num_done * (num_batches - num_done - 1))


def _announce_pass(title: str, seconds_left: float) -> None:
    if seconds_left < _MIN_SECONDS_TO_ANNOUNCE:
        return
    text = f"{title}: this pass over the images will take {format_duration(seconds_left)}."
    if seconds_left > HOUR:
        text += " Fewer images (--include or --exclude), or a GPU (--device), would shorten it."
    print_status(text)
