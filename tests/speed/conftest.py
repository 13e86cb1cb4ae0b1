import pytest

from hf_vit_igpt.speed import race


@pytest.fixture(autouse=True)
def last_contender_wins(monkeypatch):
    """No test depends on a clock. The last contender of a race is the one that is furthest from plain PyTorch."""
    monkeypatch.setattr(race, "relative_times", lambda calls: {name: 0.5**rank for rank, name in enumerate(calls)})
    # Tests outside this folder hold real races, and share the cache of their winners.
    monkeypatch.setattr(race, "_describe_cpu", lambda: ["rigged"])
