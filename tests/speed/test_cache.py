"""Built engines on disk, weights in a file, and threads."""

import os
import subprocess
import sys

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from tiny import assert_same_weights, scrambled, vit_config

from hf_vit_igpt import PatchViTForImageClassification, optimize, threads
from hf_vit_igpt.speed import cache, memory
from hf_vit_igpt.speed.graph import Graph


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def model():
    return scrambled(PatchViTForImageClassification(vit_config())).requires_grad_(False)


@pytest.fixture
def builds(monkeypatch):
    made, arrays = [], Graph.arrays
    monkeypatch.setattr(Graph, "arrays", lambda *inputs: made.append(1) or arrays(*inputs))
    return made


def logits(model):
    return optimize(model, "int8")(torch.ones(1, 3, 8, 8)).logits


def test_a_second_start_builds_nothing_until_the_weights_or_a_library_change(model, builds, monkeypatch):
    assert torch.equal(first := logits(model), logits(model))
    assert len(builds) == 1
    model.vit.blocks[0].mlp.fc2.bias[0] += 1
    assert not torch.equal(logits(model), first)
    monkeypatch.setattr(cache, "version", lambda name: "next")
    logits(model)
    assert len(builds) == 3


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_built_again(model, builds, folder, damage):
    expected, (file,) = logits(model), folder.rglob("*.npz")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    logits(scrambled(PatchViTForImageClassification(vit_config())))
    (other,) = set(folder.rglob("*.npz")) - {file}
    file.write_bytes({"emptied": b"", "cut": content[:999], "flipped": content, "swapped": other.read_bytes()}[damage])
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(model), expected)
    assert len(builds) == 3


def test_an_unwritable_cache_changes_nothing(model, folder, monkeypatch):
    expected = logits(model)
    (folder / "file").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(folder / "file"))
    assert torch.equal(logits(model), expected)


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 25_000)
    made = []
    for key in "abacab":
        cache.cached(lambda key=key: made.append(key) or {"weights": np.zeros(10_000, np.uint8)}, (), key)
        for file in folder.rglob("*.npz"):
            os.utime(file, (file.stat().st_mtime - 10,) * 2)
    assert made == [*"abcb"]


def test_weights_in_a_file_outlive_their_release(model, monkeypatch):
    monkeypatch.setattr(memory, "_MIN_BYTES", 0)
    before, optimized = set(memory._MAPS), optimize(model)
    assert len(set(memory._MAPS) - before) == 1
    memory.release_memory()
    optimized.save_pretrained("saved")
    assert_same_weights(PatchViTForImageClassification.from_pretrained("saved"), model)


@pytest.mark.parametrize(("asked", "expected"), [(None, [3]), ("64", [])])
def test_threads_keep_to_a_quota_unless_the_user_chose(monkeypatch, asked, expected):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": asked} if asked else {})
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (calls := []).append)
    threads.limit_to_cpu_quota()
    assert calls == expected


@pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP")
def test_idle_threads_spin_briefly_and_the_environment_stays_as_it_was(monkeypatch):
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    program = "import hf_vit_igpt, os; assert 'GOMP_SPINCOUNT' not in os.environ"
    log = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stderr
    assert f"GOMP_SPINCOUNT = '{threads._SPINS}'" in log
