"""Matplotlib figures without pyplot, so that no window or global state is involved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

# With maths on, a class name that holds two dollar signs would be typeset.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def shortened(name: str, length: int) -> str:
    return name if len(name) <= length else name[: length - 1] + "…"


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
