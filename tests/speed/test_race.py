"""Choosing an engine by timing, with a clock that the tests turn."""

import itertools

import huggingface_hub.constants
import pytest
import torch
from tiny import ipt_config, scrambled, vit_config

from hf_vit_igpt import IPTForImageRestoration, PatchViTForImageClassification, optimize
from hf_vit_igpt.speed import fastest_forward, race
from hf_vit_igpt.speed.race import pick_fastest, relative_times


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def taking(monkeypatch):
    """Makes a contender whose calls take these seconds in turn."""
    elapsed = []
    monkeypatch.setattr(race, "relative_times", relative_times)
    monkeypatch.setattr(race, "_clock", lambda: sum(elapsed))

    def make_contender(*seconds):
        durations = itertools.cycle(seconds)
        return lambda: lambda: elapsed.append(next(durations))

    return make_contender


def test_the_fastest_wins_despite_a_slow_start_and_interruptions(taking):
    contenders = {"steady": taking(0.02), "interrupted": taking(50, 0.9, 0.01, 0.01, 0.01), "broken": lambda: None}
    assert pick_fastest(contenders, ["work"]) == "interrupted"


def test_a_gain_within_the_noise_does_not_displace_the_plain_model(taking):
    assert pick_fastest({race.PLAIN: taking(1), "engine": taking(0.98)}, ["work"]) == race.PLAIN


def test_a_winner_is_kept_for_the_same_work_on_the_same_cpu(taking, monkeypatch):
    assert pick_fastest({"a": taking(2), "b": taking(1)}, ["work"]) == "b"
    reversed_speeds = {"a": taking(1), "b": taking(2)}
    assert pick_fastest(reversed_speeds, ["work"]) == "b"
    assert pick_fastest(reversed_speeds, ["other work"]) == "a"
    monkeypatch.setattr(race, "_describe_cpu", lambda: ["another CPU"])
    assert pick_fastest(reversed_speeds, ["work"]) == "a"


def test_fast_runs_the_plain_model_where_every_engine_is_slower(monkeypatch):
    monkeypatch.setattr(race, "relative_times", lambda calls: {name: 1 if name == race.PLAIN else 2 for name in calls})
    monkeypatch.setattr(fastest_forward, "has_openvino", lambda: False)  # tracing is slow, and bf16 serves as well
    monkeypatch.setattr("hf_vit_igpt.speed.techniques.has_fast_bf16", lambda on_cpu: True)
    ipt = scrambled(IPTForImageRestoration(ipt_config()), 0.05)
    classifier = scrambled(PatchViTForImageClassification(vit_config()))
    images = torch.rand(2, 3, 8, 8)
    for model in (ipt, classifier):
        found = optimize(model, "fast")(images)[0]
        torch.testing.assert_close(found, model(images)[0], atol=1e-6, rtol=0)
