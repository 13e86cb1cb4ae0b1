"""Messages for the person who runs a command."""

import sys

from tqdm import tqdm

from .distributed import is_main_process


def print_status(text: str) -> None:
    """Print a line to standard error, above any progress bar. Of several processes, only the main one prints."""
    if is_main_process():
        tqdm.write(text, sys.stderr)


def format_score(name: str, value: float) -> str:
    return f"{name.replace('_', ' ')} {value:.3f}"
