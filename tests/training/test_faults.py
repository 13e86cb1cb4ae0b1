"""Runs that are killed, interrupted, out of disk or out of control. Each victim is a forked process."""

import multiprocessing
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits
from tiny import vit_config, vit_processor
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import TrainerCallback

from hf_vit_igpt import PatchViTForImageClassification, VisionTrainer, VisionTrainingArguments, load_images
from hf_vit_igpt.cli.main import main
from hf_vit_igpt.outputs.integrity import has_trainer_state
from hf_vit_igpt.outputs.ownership import checkpoints_in
from hf_vit_igpt.plots.page import Report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded PyTorch")

COMMON = "--hidden_size 16 --num_hidden_layers 1 --hidden_dropout_prob 0.1 --ema_decay 0.9 --random_shift 1 --use_cpu"
SCHEDULE = "--max_steps 8 --save_steps 2 --save_total_limit 1 --lr_scheduler_type constant"
RUNS = {
    "vit": f"classification --model vit-nano --mixup_alpha 0.5 --patch_dropout 0.25 {COMMON} {SCHEDULE}",
    "igpt": f"masked-pixel --model igpt-nano --num_colors 4 {COMMON} {SCHEDULE}",
}


@pytest.fixture(autouse=True)
def no_images(monkeypatch):
    """Drawing them would take most of these tests' time."""
    monkeypatch.setattr("hf_vit_igpt.run.saving.plot_learning_curves", lambda *_: Image.new("L", (1, 1)))
    monkeypatch.setattr("hf_vit_igpt.tasks.classification.inference.classification_report", lambda *_: Report({}, []))


def run(kind, data, folder, *flags, prepare=lambda: None):
    """The command's exit status and log."""

    def child():
        torch.set_num_threads(1)  # the parent's thread pools do not survive a fork
        threadpool_limits(1)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        with Path("log.txt").open("w") as sys.stderr:
            prepare()
            status = main(["train", *RUNS[kind].split(), "--data", str(data), "--output_dir", folder, *flags])
        os._exit(status)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode, Path("log.txt").read_text()


def at_moment(number, act):
    """Moments are optimiser steps, and each file or folder of a checkpoint or model that is opened or removed."""
    moments = []

    def count(name):
        moments.append(name)
        if len(moments) == number:
            act(name)

    def audit(event, arguments):
        if event in ("os.remove", "os.rmdir") or (
            event == "open" and "w" in str(arguments[1]) and "run/" in str(arguments[0])
        ):
            name = str(arguments[0])
            if not name.endswith((".py", ".png")):
                count(name)

    def prepare():
        sys.addaudithook(audit)
        register_optimizer_step_post_hook(lambda *_: count("step"))

    return prepare


def at_step(number, act):
    def prepare():
        steps = iter(range(1, 99))
        register_optimizer_step_post_hook(lambda *_: next(steps) == number and act())

    return prepare


def assert_ends_like(folder, other):
    torch.testing.assert_close(*(load_file(f"{each}/model.safetensors") for each in (folder, other)), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["vit", pytest.param("igpt", marks=pytest.mark.slow)])
def test_killed_at_any_moment_a_run_resumes_to_the_same_weights(cli, kind, shades):
    cli("train", *RUNS[kind].split(), "--data", shades, "--output_dir", "warm-up")  # so that no fork imports anything
    assert run(kind, shades, "unbroken")[0] == 0
    num_cut_short = 0
    for trial, moment in enumerate(random.Random(kind).sample(range(2, 56), 6)):
        folder = f"{trial}-run"
        kill = at_moment(moment, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        assert run(kind, shades, folder, prepare=kill)[0] == -signal.SIGKILL
        num_cut_short += not all(map(has_trainer_state, checkpoints_in(Path(folder))))
        status, log = run(kind, shades, folder, "--resume_from_checkpoint")
        assert status == 0, log
        assert_ends_like(folder, "unbroken")
    assert num_cut_short >= 1


def test_signals_save_the_step_and_a_finished_run_resumes_to_itself(shades):
    run("vit", shades, "unbroken")
    for number in (signal.SIGINT, signal.SIGTERM):
        folder = number.name
        status, log = run("vit", shades, folder, prepare=at_step(5, lambda number=number: os.kill(os.getpid(), number)))
        assert (status, checkpoints_in(Path(folder))[-1].name) == (128 + number, "checkpoint-5")
        assert "Stopped after saving step 5" in log
        assert run("vit", shades, folder, "--resume_from_checkpoint")[0] == 0
        assert_ends_like(folder, "unbroken")
    assert run("vit", shades, folder, "--resume_from_checkpoint")[0] == 0
    assert_ends_like(folder, "unbroken")


@pytest.mark.parametrize(
    ("number", "method"), [(signal.SIGTERM, "fork"), pytest.param(signal.SIGINT, "spawn", marks=pytest.mark.slow)]
)
def test_a_signal_to_the_whole_group_leaves_a_checkpoint_though_workers_run(shades, number, method):
    def prepare():
        os.setpgrp()
        at_step(5, lambda: os.killpg(0, number))()

    run("vit", shades, "unbroken")
    workers = "--dataloader_num_workers", "1", "--dataloader_multiprocessing_context", method
    status, log = run(
        "vit", shades, "run", *workers, "--dataloader_persistent_workers", "--eval_strategy", "no", prepare=prepare
    )
    assert (status, checkpoints_in(Path("run"))[-1].name) == (128 + number, "checkpoint-5"), log
    assert "Traceback" not in log
    assert run("vit", shades, "run", "--resume_from_checkpoint", "--dataloader_multiprocessing_context", "fork")[0] == 0
    assert_ends_like("run", "unbroken")


@pytest.mark.parametrize("largest_file", [10_000, 30_000], ids=["in safetensors", "in PyTorch"])
def test_a_disk_that_takes_no_more_keeps_the_last_good_checkpoint(shades, largest_file):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    status, log = run("vit", shades, "run", "--disable_tqdm", "--logging_steps", "99", prepare=at_step(3, fill_disk))
    assert status == 1
    assert log.splitlines()[-1].startswith("error: could not write run/checkpoint-4")
    assert [(path.name, has_trainer_state(path)) for path in checkpoints_in(Path("run"))] == [("checkpoint-2", True)]


def test_spoiled_weights_are_not_saved_and_python_resumes_past_a_broken_checkpoint(shades):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 3:
                model.classifier.bias.data[0] = torch.nan

    def trainer(*callbacks):
        args = VisionTrainingArguments("run", max_steps=4, save_steps=1, save_total_limit=1)
        model = PatchViTForImageClassification(vit_config(num_labels=2))
        return VisionTrainer(
            model, args, None, load_images(shades)["train"], None, vit_processor(), callbacks=list(callbacks)
        )

    with pytest.raises(FloatingPointError, match="nan by step 3"):
        trainer(Spoil()).train()
    assert [path.name for path in checkpoints_in(Path("run"))] == ["checkpoint-2"]
    Path("run/checkpoint-3").mkdir()
    assert trainer().train(resume_from_checkpoint=True).global_step == 4


def test_a_truncated_model_is_refused(cli, classifier, shades):
    Path("cut").mkdir()
    for file in classifier.glob("*.*"):
        content = file.read_bytes()
        Path("cut", file.name).write_bytes(content[:-100] if file.suffix == ".safetensors" else content)
    assert "damaged or incomplete" in cli("evaluate", "cut", "--data", shades, fails=True).error
