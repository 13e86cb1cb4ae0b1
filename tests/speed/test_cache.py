"""The cache of built engines, memory-mapped weights, and threads."""

import errno
import os
import stat
import sys
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import onnx
import psutil
import pytest
import torch
from tiny import assert_same_weights, scrambled, vit_config

from hf_vit_igpt import PatchViTForImageClassification, optimize, threads
from hf_vit_igpt.speed import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def model():
    return scrambled(PatchViTForImageClassification(vit_config())).requires_grad_(False)


@pytest.fixture
def builds(monkeypatch):
    """The list of the ONNX models that are written during the test."""
    models = []
    make_model = onnx.helper.make_model

    def record(*arguments, **options):
        models.append(make_model(*arguments, **options))
        return models[-1]

    monkeypatch.setattr(onnx.helper, "make_model", record)
    return models


def tokens(model):
    """These come from the very graph that `optimize` probes, as the model has two blocks. So one graph is built."""
    return optimize(model, "int8").vit(torch.ones(1, 3, 8, 8)).last_hidden_state


def test_a_second_start_builds_nothing_until_the_weights_or_a_library_change(model, builds, monkeypatch):
    first = tokens(model)
    assert torch.equal(tokens(model), first)
    assert len(builds) == 1
    model.vit.blocks[0].mlp.fc2.bias[0] += 1
    assert not torch.equal(tokens(model), first)
    monkeypatch.setattr(cache, "version", lambda name: "next")
    tokens(model)
    assert len(builds) == 3


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_built_again(model, builds, folder, damage):
    expected = tokens(model)
    (file,) = folder.rglob("*.npz")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    tokens(scrambled(PatchViTForImageClassification(vit_config())))
    (other,) = set(folder.rglob("*.npz")) - {file}
    file.write_bytes({"emptied": b"", "cut": content[:999], "flipped": content, "swapped": other.read_bytes()}[damage])
    assert torch.equal(tokens(model), expected)
    assert torch.equal(tokens(model), expected)
    assert len(builds) == 3


def test_a_cache_folder_that_cannot_be_made_changes_nothing(model, folder, monkeypatch):
    expected = tokens(model)
    (folder / "file").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(folder / "file"))
    assert torch.equal(tokens(model), expected)


def test_a_read_only_cache_is_still_read(model, builds, monkeypatch):
    """As in a container whose image holds the engines. Permissions would not stop root, so the writes are patched."""

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    expected = tokens(model)
    monkeypatch.setattr(Path, "mkdir", refuse)
    monkeypatch.setattr(Path, "touch", refuse)
    assert torch.equal(tokens(model), expected)
    assert len(builds) == 1
    assert not torch.equal(tokens(scrambled(model)), expected)  # an engine that cannot be stored still runs


@pytest.mark.skipif(sys.platform == "win32", reason="has no umask")
def test_entries_follow_the_umask(model, folder):
    previous = os.umask(0o027)
    try:
        tokens(model)
    finally:
        os.umask(previous)
    (file,) = folder.rglob("*.npz")
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    assert stat.S_IMODE(file.parent.stat().st_mode) == 0o750


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25_000)  # two entries
    built = []

    def build():
        built.append(name)
        return {"weights": np.zeros(10_000, np.uint8)}

    for name in "abacab":
        cache.load_or_build(build, key=[name], libraries=[])
        for file in folder.rglob("*.npz"):  # ten seconds pass
            earlier = file.stat().st_mtime - 10
            os.utime(file, (earlier, earlier))
    assert "".join(built) == "abcb"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_a_large_models_pytorch_weights_take_no_memory_and_are_still_whole():
    model = scrambled(PatchViTForImageClassification(vit_config(hidden_size=512, num_hidden_layers=1)))
    optimized = optimize(model)
    address = optimized.vit.blocks[0].mlp.fc1.weight.data_ptr()
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(bound, 16) for bound in region.addr.split("-"))
        if start <= address < end:
            break
    assert region.rss == 0
    optimized.save_pretrained("saved")
    assert_same_weights(PatchViTForImageClassification.from_pretrained("saved"), model)


@pytest.mark.parametrize(("asked", "expected"), [(None, [3]), ("64", [])])
def test_threads_keep_to_a_quota_unless_the_user_chose(monkeypatch, asked, expected):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": asked} if asked else {})
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    threads.limit_to_cpu_quota()
    assert calls == expected
