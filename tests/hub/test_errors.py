"""A model or a dataset that the Hub does not give: the error says why."""

import os
import time
from pathlib import Path

import pytest
from fake_hub import READ_TOKEN
from huggingface_hub import get_session
from huggingface_hub.utils import httpx

from hf_vit_igpt import InputError, Predictor, load_images

LOADERS = {
    "model": lambda: Predictor("owner/thing"),
    "revision": lambda: Predictor("owner/thing@main"),
    "dataset": lambda: load_images("owner/thing"),
}


@pytest.fixture(params=LOADERS)
def load(request, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's pauses between attempts
    return LOADERS[request.param]


def test_a_gated_repository(hub, load, monkeypatch):
    hub.add("owner/thing", {"README.md": b"", "config.json": b"{}", "train.tar": b""}, gated=True)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(InputError, match=rf"is a gated \w+: ask for access at {hub.url}/(datasets/)?owner/thing,"):
        load()


def test_a_bad_token(hub, load, monkeypatch):
    hub.add("owner/thing", {})
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(InputError, match="refused the token: Invalid credentials"):
        load()


def test_an_unknown_name(hub, load):
    with pytest.raises(FileNotFoundError, match=r"the Hub has no \w+ of that name"):
        load()


def test_an_outage(hub, load):
    hub.outages = {"download": [503] * 100, "info": [503] * 100}
    with pytest.raises(InputError, match=r"the Hub answered: .*503"):
        load()


def test_no_network(hub, load, monkeypatch):
    def fail(*args, **kwargs):
        raise httpx.ConnectError("Network is unreachable")

    monkeypatch.setattr(type(get_session()), "send", fail)
    with pytest.raises(InputError, match=r"no connection to the Hub.*Network is unreachable"):
        load()


def test_offline_mode(load):
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        load()


def test_weights_that_this_user_may_not_read_are_not_called_damaged(classifier, monkeypatch):
    def open_as_a_colleague(file, *args, open_file=Path.open, **kwargs):
        if file.name == "model.safetensors":  # a mode would not stop root, who often runs the tests
            raise PermissionError(13, os.strerror(13), str(file))
        return open_file(file, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_as_a_colleague)
    with pytest.raises(InputError, match=r"cannot read the weights.*Permission denied"):
        Predictor(classifier)
