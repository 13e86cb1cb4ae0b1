"""Each command writes over an earlier result. Each of its writes fails in turn, and each moment stands for a kill."""

import errno
import os
import random
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
from PIL import Image
from tiny import write_class_folders

from hf_vit_igpt import InputError, PatchViTForImageClassification, Predictor
from hf_vit_igpt.cli.main import main
from hf_vit_igpt.outputs.folders import OutputFolder

TRAIN = "train classification --model vit-nano --hidden_size 8 --num_hidden_layers 1 --max_steps 1 --output_dir out"
# The earlier command, then the one that replaces its result.
COMMANDS = {
    "train": (f"{TRAIN} --data data", f"{TRAIN} --data renamed --overwrite_output_dir"),
    "convert": (
        "convert {segmenter} --to native --output_dir out",
        "convert {classifier} --to native --output_dir out --overwrite_output_dir",
    ),
    "export": (
        f"{TRAIN} --data data",
        "convert {classifier} --to transformers --output_dir out --overwrite_output_dir",
    ),
    "probe": (f"{TRAIN} --data data", "probe {classifier} --data renamed --output_dir out --overwrite_output_dir"),
    "evaluate": (
        "evaluate {classifier} --data data --report_dir out",
        "evaluate {classifier} --data data --split validation --report_dir out",
    ),
    "predict": (
        "predict {segmenter} data/dark/0.png --output_dir out",
        "predict {segmenter} data/bright/0.png --output_dir out",
    ),
    "table": ("predict {classifier} data --output out/a.csv", "predict {classifier} renamed --output out/a.csv"),
    "embed": ("embed {classifier} data --output out/a.npz", "embed {classifier} renamed --output out/a.npz"),
    "explain": (
        "explain {classifier} data/dark/0.png --output out/a.png",
        "explain {classifier} data/bright/0.png --output out/a.png",
    ),
    "sample": ("sample {next_pixel_model} --output out/a.png", "sample {next_pixel_model} --output out/a.png --seed 1"),
}
_MAX_FAILURES = 16
_watchers = []


def _audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _watchers and (writes or event in ("os.rename", "os.remove", "os.mkdir")):
        path = str(arguments[0])
        # The model's twenty source files all go the same way, so one stands for them.
        if "/out/" in f"/{path}/" and (not path.endswith(".py") or path.endswith("layers.py")):
            watch = _watchers.pop()
            try:
                watch(event)
            finally:
                _watchers.append(watch)


sys.addaudithook(_audit)


def watched(watch, action):
    _watchers.append(watch)
    try:
        return action()
    finally:
        _watchers.clear()


def visible(folder="out"):
    names = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*") if file.is_file()}
    timed = ("results.json", "trainer_state.json", "training_args.bin", ".npz")  # they differ from run to run
    return {
        name: bool(file.stat().st_size) if name.endswith(timed) else file.read_bytes()
        for name, file in names.items()
        if "/." not in f"/{name}"
    }


@pytest.fixture
def replacing(request, monkeypatch, classifier, segmenter, next_pixel_model):
    """Makes the earlier result in `out` and a copy in `old`, and gives the second command."""
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **__: Image.new("L", (1, 1)).save(file, "PNG")
    )
    shutil.copytree(write_class_folders(Path("data"), 4, seed=5), "renamed")
    Path("renamed/bright").rename("renamed/sunny")
    models = {"classifier": classifier, "segmenter": segmenter, "next_pixel_model": next_pixel_model}
    first, second = (command.format(**models).split() for command in COMMANDS[request.param])
    assert main(first) == 0
    if request.param == "explain":
        Image.new("L", (2, 2)).save("out/a.png")
    Path("out/notes.txt").write_text("mine")
    shutil.copytree("out", "old")
    return lambda: main(second)


def assert_whole_or_refused(folder, old, new):
    found = visible(folder)
    assert found["notes.txt"] == b"mine"
    if found in (old, new):
        return
    assert all(content in (old.get(name), new.get(name)) for name, content in found.items())  # no half file
    if "config.json" in old:
        with pytest.raises(InputError, match="incomplete"):
            Predictor(folder)
    if "0.mask.png" not in old:  # each prediction stands alone
        OutputFolder(folder)  # as the next command does
        assert visible(folder) == new


@pytest.mark.parametrize("replacing", COMMANDS, indirect=True)
@pytest.mark.slow
def test_at_every_moment_and_after_every_failure_a_result_is_whole_or_refused(replacing, capsys):
    moments = []
    assert watched(lambda _: moments.append(shutil.copytree("out", f"moment-{len(moments)}")), replacing) == 0
    old, new = visible("old"), visible()
    assert moments
    for moment in moments:
        assert_whole_or_refused(moment, old, new)

    # Every moment was checked above. A failure needs a new run of the command, so a long one fails at a sample.
    failing_moments = sorted(random.Random(0).sample(range(len(moments)), min(len(moments), _MAX_FAILURES)))
    num_failed = 0
    for number in failing_moments:
        shutil.rmtree("out")
        shutil.copytree("old", "out")
        events = count()

        def fail(event, events=events, number=number):
            if next(events) == number:
                raise OSError(errno.ENOSPC, "No space left on device")

        capsys.readouterr()
        if watched(fail, replacing):
            num_failed += 1
            assert capsys.readouterr().err.splitlines()[-1].startswith("error: could not write")
        assert_whole_or_refused("out", old, new)
    assert num_failed


def test_save_pretrained_never_leaves_new_classes_beside_old_weights(classifier, monkeypatch):
    shutil.copytree(classifier, "out")
    model = PatchViTForImageClassification.from_pretrained(classifier, id2label={0: "dark", 1: "bright"})

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained("out")
    assert visible() == visible(classifier)
