import gc
import json
import os
import socket
from types import SimpleNamespace

import datasets
import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
import torch
import transformers.utils.hub
from fake_hub import WRITE_TOKEN, FakeHub
from PIL import Image
from tiny import (
    BLOCKS,
    GAN,
    IPT,
    save_image,
    smooth_image,
    write_backbone,
    write_class_folders,
    write_market_folders,
    write_masked_folders,
    write_mvtec_folders,
    write_yolo_folders,
)

from hf_vit_igpt import train
from hf_vit_igpt.cli.main import main
from hf_vit_igpt.convert.to_openvino import get_core


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="also run the tests that fetch published checkpoints")
    parser.addoption("--slow", action="store_true", help="also run the slowest tests, as CI does")


def pytest_configure(config):
    config.addinivalue_line("markers", "draws_plots: its runs draw their real plots, and not blank ones")
    # Tests run in two processes, and their models are too small to gain from threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    for item in items:
        for name in ("download", "slow"):
            if item.get_closest_marker(name) and not config.getoption(f"--{name}"):
                item.add_marker(pytest.mark.skip(reason=f"needs --{name}"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Trainer collects garbage in every run, and would walk every library that was imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")
    huggingface_hub.constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="session", autouse=True)
def empty_model_cache(tmp_path_factory):
    """No test or fixture sees the models in this machine's cache. Returns that cache, for the tests that download."""
    real_cache = huggingface_hub.constants.HF_HUB_CACHE
    huggingface_hub.constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(tmp_path_factory.mktemp("models"))
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    return real_cache


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path, empty_model_cache):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    if "download" in request.keywords:
        monkeypatch.setenv("HF_HUB_CACHE", empty_model_cache)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", empty_model_cache)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    else:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(socket, "getaddrinfo", _loopback_only)


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Matplotlib takes three quarters of a tiny run's time, so only tests marked `draws_plots` get a run's plots."""
    if "draws_plots" in request.keywords:
        return
    names = ["run.saving.plot_learning_curves"]
    for name in ("confusion_matrix", "mistakes", "reliability", "thresholds"):
        names.append(f"tasks.classification.report.plot_{name}")
    names.append("tasks.anomaly.report.plot_anomaly_scores")
    for name in names:
        monkeypatch.setattr(f"hf_vit_igpt.{name}", lambda *_, **__: Image.new("L", (1, 1)))


@pytest.fixture
def one_openvino_core(monkeypatch):
    """An export's script makes a core of its own. Several in one process corrupt its memory, as `get_core` explains."""
    core = get_core()
    monkeypatch.setattr("openvino.Core", lambda: core)


def _loopback_only(host, *args, resolve=socket.getaddrinfo, **kwargs):
    assert host in ("127.0.0.1", "localhost"), f"a test tried to reach {host}"
    return resolve(host, *args, **kwargs)


@pytest.fixture
def hub(isolated, monkeypatch, tmp_path):
    """An empty Hub on loopback and an empty cache, for this process and for those it starts."""
    server, home = FakeHub(), tmp_path / "hub-home"
    shared = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
    shared |= {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    others = {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_TOKEN": WRITE_TOKEN, "no_proxy": "127.0.0.1"}
    for name, value in (shared | others).items():
        monkeypatch.setenv(name, str(value))
    # The libraries read the environment once, when they are imported.
    file_url = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
        huggingface_hub.constants.ENDPOINT, server.url
    )
    for name, value in (shared | {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": file_url}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. `records` are its lines of JSON, and `error` its last error message."""

    def run(*words, fails=False):
        capsys.readouterr()
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        records = [json.loads(line) for line in out.splitlines()]
        error = err[err.rfind("error:") :].strip() if fails else None
        return SimpleNamespace(records=records, result=records[-1] if records else None, error=error, log=err)

    return run


@pytest.fixture(scope="session")
def shades(tmp_path_factory):
    """Split folders of dark and bright 8x8 images."""
    root = tmp_path_factory.mktemp("shades")
    for seed, (split, count) in enumerate((("train", 20), ("test", 6))):
        write_class_folders(root / split, count, seed)
    return root


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    """Images of a bright box on a dark ground, with their masks."""
    root = tmp_path_factory.mktemp("boxes")
    for seed, (split, count) in enumerate((("train", 16), ("validation", 5))):
        write_masked_folders(root / split, count, seed)
    (root / "id2label.json").write_text(json.dumps({"0": "ground", "1": "box"}))
    return root


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """Images of a red or a green square, or of none, in YOLO's layout."""
    root = tmp_path_factory.mktemp("squares")
    for seed, (split, count) in enumerate((("train", 24), ("val", 6))):
        write_yolo_folders(root, split, count, seed)
    return root


@pytest.fixture(scope="session")
def market(tmp_path_factory):
    return write_market_folders(tmp_path_factory.mktemp("market"))


def _trained(factory, task, preset, data, **options):
    folder = factory.mktemp(task)
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_steps": 30, "eval_steps": 15}
    train(task, data, folder, model=preset, **{**small, "learning_rate": 5e-3, **options})
    return folder


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, shades):
    return _trained(tmp_path_factory, "classification", "vit-nano", shades)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def fine_tuned(tmp_path_factory, shades, backbone):
    """A classifier by the default recipe for a small dataset: frozen blocks, a refitted head and a temperature."""
    folder = tmp_path_factory.mktemp("fine-tuned")
    train("classification", shades, folder, model=backbone)
    return folder


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory, boxes):
    return _trained(tmp_path_factory, "segmentation", "vit-nano", boxes, image_size=16, max_steps=60)


@pytest.fixture(scope="session")
def detector(tmp_path_factory, squares):
    resnet = {"resnet_block": "basic", "resnet_stem_size": 8, "resnet_sizes": [16], "resnet_depths": [1]}
    shape = {
        "num_hidden_layers": 1,
        "num_decoder_layers": 1,
        "num_queries": 2,
        "hidden_size": 32,
        "image_size": [24, 32],
    }
    run = {"max_steps": 200, "eval_steps": 100, "per_device_train_batch_size": 8, "hidden_dropout_prob": 0.0}
    return _trained(tmp_path_factory, "detection", "detr-nano", squares, **resnet, **shape, **run, min_crop_area=1.0)


@pytest.fixture(scope="session")
def next_pixel_model(tmp_path_factory, shades):
    return _trained(tmp_path_factory, "next-pixel", "igpt-nano", shades, num_colors=6, class_conditional=True)


@pytest.fixture(scope="session")
def masked_pixel_model(tmp_path_factory, shades):
    return _trained(tmp_path_factory, "masked-pixel", "igpt-nano", shades, num_colors=6)


@pytest.fixture(scope="session")
def autoencoder(tmp_path_factory, shades):
    return _trained(tmp_path_factory, "masked-patch", "vit-nano", shades, per_device_train_batch_size=16)


@pytest.fixture(scope="session")
def matcher(tmp_path_factory, market):
    folder = tmp_path_factory.mktemp("reid")
    run = {"max_steps": 40, "eval_steps": 20, "random_erasing": 0.0}
    train("reid", market, folder, model="transreid-nano", **BLOCKS, image_size=8, patch_size=4, patch_stride=2, **run)
    return folder


@pytest.fixture(scope="session")
def gan(tmp_path_factory, shades, classifier):
    folder = tmp_path_factory.mktemp("gan")
    plain = {"differentiable_augmentation": False, "learning_rate": 3e-3, "ema_decay": 0.9}
    train(
        "gan",
        shades,
        folder,
        model="transgan-nano",
        **GAN,
        **plain,
        feature_model=str(classifier),
        max_steps=200,
        eval_steps=100,
    )
    return folder


@pytest.fixture(scope="session")
def restorer(tmp_path_factory):
    root = tmp_path_factory.mktemp("restoration")
    for index in range(12):
        save_image(root / "data" / f"{index}.png", smooth_image(index))
    train(
        "restoration",
        root / "data",
        root / "run",
        model="ipt-nano",
        **IPT,
        max_steps=120,
        eval_steps=60,
        learning_rate=5e-3,
    )
    return root / "run"


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """Striped parts in MVTec's layout, some with a red spot."""
    return write_mvtec_folders(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="session")
def anomaly_detector(tmp_path_factory, parts):
    folder = tmp_path_factory.mktemp("anomaly")
    train("anomaly", parts, folder, model="vit-nano", **BLOCKS, bank_size=500)
    return folder


@pytest.fixture(
    params=[
        "fine_tuned",
        "segmenter",
        "detector",
        "next_pixel_model",
        "masked_pixel_model",
        "autoencoder",
        "matcher",
        "restorer",
        "gan",
        "anomaly_detector",
    ]
)
def trained(request):
    """A run's folder, for each task in turn."""
    return request.getfixturevalue(request.param)
