"""Changing a setting for the duration of one call into Trainer, which takes its settings from attributes."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_attributes(target: object, **values: object) -> Iterator[None]:
    originals = {name: getattr(target, name) for name in values}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in originals.items():
            setattr(target, name, value)
