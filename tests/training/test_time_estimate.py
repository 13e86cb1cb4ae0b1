"""The clock is a pretend one, which moves only when a step or a batch says so."""

from types import SimpleNamespace

import pytest
from transformers import TrainerState

from hf_vit_igpt import VisionTrainingArguments, console
from hf_vit_igpt.training import time_estimate


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (console, time_estimate):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(
    ("step_seconds", "arguments", "options", "expected"),
    [
        (0.6, {}, {}, "about 10 minutes.\n"),
        (0.6, {}, {"work_after": 2}, "about 30 minutes.\n"),
        (0.6, {"eval_strategy": "epoch"}, {"num_validation_images": 2400}, "about 20 minutes.\n"),
        (36, {"time_limit": 640}, {}, "about 10 minutes.\n"),
        (36, {"num_train_epochs": 10}, {}, "--num_train_epochs under 10"),
    ],
)
def test_the_first_steps_say_how_long_all_will_take(clock, capsys, step_seconds, arguments, options, expected):
    args = VisionTrainingArguments("out", per_device_train_batch_size=8, **arguments)
    state = TrainerState(max_steps=1000, num_train_epochs=10)
    callback = time_estimate.AnnounceDuration(**options)
    callback.on_train_begin(args, state, None)
    clock.now += 3  # the warm-up
    for state.global_step in range(1, 13):
        clock.now += step_seconds
        callback.on_step_end(args, state, None)
    printed = capsys.readouterr().err
    assert printed.count("Training will take") == 1
    assert expected in printed


@pytest.mark.parametrize(("later_seconds", "expected"), [(0.6, ["about 10 minutes."]), (2.5, [])])
def test_a_slow_first_epoch_is_corrected_once(clock, capsys, later_seconds, expected):
    args = VisionTrainingArguments("out")
    state = TrainerState(max_steps=1100, num_train_epochs=11)
    callback = time_estimate.AnnounceDuration()
    callback.on_train_begin(args, state, None)
    for state.global_step in range(1, 400):
        clock.now += 3 if state.global_step <= 100 else later_seconds
        callback.on_step_end(args, state, None)
        if state.global_step % 100 == 0:
            callback.on_epoch_end(args, state, None)
    _, *corrections = capsys.readouterr().err.splitlines()
    assert [line.partition("will take ")[2] for line in corrections] == expected


@pytest.mark.parametrize(("num_batches", "expected"), [(20, ""), (1200, "about 20 minutes."), (9000, "--device")])
def test_only_a_long_pass_is_announced(clock, capsys, num_batches, expected):
    for _ in console.announce_long_pass(range(num_batches), num_batches, "Caching"):
        clock.now += 1
    printed = capsys.readouterr().err
    assert printed.count("\n") == bool(expected)
    assert expected in printed
