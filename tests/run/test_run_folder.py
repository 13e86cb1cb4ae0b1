"""Two commands never write to one folder, and neither a damaged checkpoint nor an incomplete model loses work."""

import multiprocessing
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from tiny import assert_same_weights

from hf_vit_igpt import InputError, Predictor, train
from hf_vit_igpt.outputs.folders import OutputFolder
from hf_vit_igpt.outputs.ownership import MODEL
from hf_vit_igpt.training.console import Console

SMALL = {"model": "vit-nano", "hidden_size": 16, "num_hidden_layers": 1, "max_steps": 4, "save_steps": 2}


@contextmanager
def another_process_writing_to(folder):
    """Yields the process, which holds the folder's lock until it is killed."""
    context = multiprocessing.get_context("fork")
    is_locked = context.Event()

    def hold():
        with OutputFolder(folder).locked():
            is_locked.set()
            context.Event().wait(120)

    process = context.Process(target=hold)
    process.start()
    try:
        assert is_locked.wait(60)
        yield process
    finally:
        process.kill()
        process.join()


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded PyTorch")
@pytest.mark.parametrize(
    "command",
    [
        "train classification --data {shades} --model vit-nano --hidden_size 16 --max_steps 1 --output_dir out",
        "probe {classifier} --data {shades} --output_dir out",
        "convert {classifier} --to native --output_dir out",
        "evaluate {classifier} --data {shades} --report_dir out",
        "predict {segmenter} {shades}/test/dark/0.png --output_dir out",
        "inspect {shades} --report_dir out",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_folder_in_use_is_refused_and_a_kill_leaves_no_stale_lock(cli, command, shades, classifier, segmenter):
    words = command.format(shades=shades, classifier=classifier, segmenter=segmenter).split()
    with another_process_writing_to("out"):
        assert "another command is writing to out" in cli(*words, fails=True).error
        assert not list(Path("out").glob("[!.]*"))
    cli(*words)
    assert list(Path("out").glob("[!.]*"))


@pytest.mark.parametrize("second_options", [{"overwrite_output_dir": True}, {"resume_from_checkpoint": True}])
def test_a_run_holds_its_folder_under_any_name_until_it_ends(shades, monkeypatch, second_options):
    errors = []

    def start_second_run(self, args, state, control, **kwargs):
        if state.global_step == 3:
            with ThreadPoolExecutor(1) as thread:
                second = thread.submit(train, "classification", shades, "link", **SMALL, **second_options)
                errors.append(second.exception())

    monkeypatch.setattr(Console, "on_step_end", start_second_run)
    Path("out").mkdir()
    Path("link").symlink_to("out")
    first = train("classification", shades, "out", **SMALL)
    assert ["another command is writing" in str(error) for error in errors] == [True]
    assert_same_weights(Predictor("out").model, first.model)


@pytest.mark.parametrize("size", [None, 100], ids=["no weights", "weights cut short"])
def test_an_incomplete_model_does_not_replace_a_whole_one(classifier, size):
    shutil.copytree(classifier, "out")
    with (
        pytest.raises(InputError, match="the new model was not saved"),
        OutputFolder("out").replacing(MODEL) as staging,
    ):
        shutil.copy(classifier / "config.json", staging)
        if size is not None:
            (staging / "model.safetensors").write_bytes((classifier / "model.safetensors").read_bytes()[:-size])
    assert_same_weights(Predictor("out").model, Predictor(classifier).model)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, shades):
    return train("classification", shades, tmp_path_factory.mktemp("finished"), **SMALL)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-40])


def zero_the_middle(file):
    content = file.read_bytes()
    third = len(content) // 3
    file.write_bytes(content[:third] + bytes(third) + content[2 * third :])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer.pt", cut_short),
        ("optimizer.pt", zero_the_middle),
        ("optimizer.pt", Path.unlink),
        ("scheduler.pt", cut_short),
        ("rng_state.pth", cut_short),
        ("model.safetensors", cut_short),
        ("split.safetensors", cut_short),
        ("config.json", cut_short),
    ],
)
def test_resuming_passes_over_a_damaged_checkpoint(shades, finished, caplog, name, damage):
    shutil.copytree(finished.output_dir, "run")
    damage(Path("run/checkpoint-4", name))
    with pytest.raises(InputError, match=name):
        train("classification", shades, "run", resume_from_checkpoint="run/checkpoint-4")
    resumed = train("classification", shades, "run", resume_from_checkpoint=True)
    assert name in caplog.text
    assert_same_weights(resumed.model, finished.model)


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_again_over_its_weights(shades, finished):
    shutil.copytree(finished.output_dir / "checkpoint-4", "run/checkpoint-4")
    shutil.copy(finished.output_dir / "recipe.yaml", "run")
    cut_short(Path("run/checkpoint-4/optimizer.pt"))
    with pytest.raises(InputError, match=r"optimizer\.pt is damaged.*--model"):
        train("classification", shades, "run", resume_from_checkpoint=True)
    assert Predictor("run/checkpoint-4").task == "classification"
