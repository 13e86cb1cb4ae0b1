import io
import socket
import tarfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Features, Image, IterableDataset
from PIL.Image import fromarray
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import assert_same_weights

from hf_vit_igpt import Predictor, load_images, train
from hf_vit_igpt.data.rows import ImageRows
from hf_vit_igpt.models.images import read_image
from hf_vit_igpt.training.batches import StreamLoader

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "streaming": True}


@pytest.fixture(autouse=True)
def no_pause_between_passes(monkeypatch):
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)


def encoded(shade):
    """Each image is known by its shade, and is bright from 120 up."""
    file = io.BytesIO()
    fromarray(np.full((8, 8), shade, np.uint8)).save(file, "PNG")
    return file.getvalue()


def shade_of(image):
    return int(read_image(image)[0, 0, 0])


def write_shards(folder, kind, name="train", shades=range(240), num_shards=4):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(np.array_split(shades, num_shards)):
        path, labels = Path(folder, f"{name}-{number:03}"), [int(shade >= 120) for shade in part]
        if kind == "tar":
            with tarfile.open(f"{path}.tar", "w") as archive:
                for shade, label in zip(part, labels, strict=True):
                    for suffix, content in (("png", encoded(shade)), ("cls", b"%d" % label)):
                        entry = tarfile.TarInfo(f"{shade}.{suffix}")
                        entry.size = len(content)
                        archive.addfile(entry, io.BytesIO(content))
            continue
        columns = {"img": [{"bytes": encoded(shade), "path": None} for shade in part], "label": labels}
        if kind == "declared":
            table = Dataset.from_dict(columns, Features(img=Image(), label=ClassLabel(names=["dark", "bright"])))
        else:
            table = Dataset.from_dict(columns | {"label": [["dark", "bright"][label] for label in labels]})
        table.to_parquet(f"{path}.parquet")
    return folder


@pytest.mark.parametrize("kind", ["declared", "plain", "tar"])
def test_a_stream_and_its_validation_split_hold_every_image_once(kind):
    splits = load_images(write_shards("shards", kind), streaming=True)
    assert (type(splits["train"]), type(splits["validation"])) == (IterableDataset, Dataset)
    assert 10 < len(splits["validation"]) < 40
    found = [
        (shade_of(row["image"]), split.features["label"].names[row["label"]])
        for split in splits.values()
        for row in split
    ]
    names = "01" if kind == "tar" else ["dark", "bright"]
    assert sorted(found) == [(shade, names[shade >= 120]) for shade in range(240)]
    assert sum(map(len, load_images("shards").values())) == 240


@pytest.mark.parametrize("num_shards", [3, 4])
def test_processes_read_disjoint_shares_and_each_pass_is_shuffled_anew(num_shards):
    rows = ImageRows(
        load_images(write_shards("shards", "declared", num_shards=num_shards), streaming=True, validation_fraction=0)[
            "train"
        ]
    )
    passes = []
    for rank in range(2):
        args = SimpleNamespace(process_index=rank, world_size=2, dataloader_num_workers=0, dataloader_pin_memory=False)
        args.dataloader_multiprocessing_context = None
        loader = StreamLoader(rows, lambda examples: [shade_of(each.image) for each in examples], 120, 0, args)
        passes.append(list(islice(loader, 2)))
    for first, second in zip(*passes, strict=True):
        assert sorted(first + second) == list(range(240))
    assert passes[0][0] != passes[0][1]


def test_only_a_bounded_part_of_the_stream_is_read():
    num_read = 0

    def endless():
        nonlocal num_read
        while True:
            num_read += 1
            assert num_read < 20_000
            yield {"image": images[num_read % 240], "label": int(num_read % 240 >= 120)}

    images = [{"bytes": encoded(shade), "path": None} for shade in range(240)]
    stream = IterableDataset.from_generator(
        endless, Features(image=Image(), label=ClassLabel(names=["dark", "bright"]))
    )
    run = train("classification", stream, "run", model="vit-nano", max_steps=2, validation_fraction=0, **SMALL)
    assert run.scores["num_parameters"]


@pytest.mark.parametrize(
    ("kind", "task", "preset", "options"),
    [
        ("plain", "classification", "vit-nano", {"mixup_alpha": 0.5, "dataloader_num_workers": 2}),
        ("tar", "masked-pixel", "igpt-nano", {"num_colors": 4}),
    ],
)
def test_resuming_a_stream_changes_nothing(kind, task, preset, options):
    data = write_shards("shards", kind)
    options = {**SMALL, **options, "max_steps": 8, "save_steps": 5, "per_device_train_batch_size": 50}
    train(task, data, "whole", model=preset, load_best_model_at_end=False, **options)
    train(
        task,
        data,
        "resumed",
        model=preset,
        load_best_model_at_end=False,
        resume_from_checkpoint="whole/checkpoint-5",
        **options,
    )
    assert_same_weights(Predictor("resumed").model, Predictor("whole").model)


@pytest.mark.parametrize(("kind", "streaming"), [("declared", True), ("tar", True), ("declared", False)])
def test_training_on_a_hub_dataset_with_tensorboard(cli, hub, kind, streaming):
    write_shards("data", kind)
    write_shards("data", kind, "test", [3, 20, 250, 255, 244], 1)
    hub.add("owner/shades", {file.as_posix(): file.read_bytes() for file in Path("data").iterdir()})
    small = ("--model", "vit-nano", "--hidden_size", 16, "--num_hidden_layers", 1, "--learning_rate", 5e-3)
    flags = ("--max_steps", 15, "--eval_steps", 15, "--report_to", "tensorboard", "--output_dir", "run")
    result = cli("train", "classification", "--data", "owner/shades", "--streaming", streaming, *small, *flags).result
    assert (result["test"]["num_images"], result["test"]["accuracy"]) == (5, 1)
    (events,) = Path("run").rglob("events.out.*")
    logged = EventAccumulator(str(events)).Reload().Scalars("eval/accuracy")[-1]
    assert (logged.step, logged.value) == (15, pytest.approx(result["validation"]["accuracy"]))


def test_streaming_needs_max_steps_and_shards(shades):
    with pytest.raises(ValueError, match="needs max_steps"):
        train("classification", shades, "run", model="vit-nano", streaming=True)
    with pytest.raises(ValueError, match="loose images"):
        load_images(shades, streaming=True)


def test_an_archive_beside_its_images_is_no_shard():
    write_shards("photos", "tar")
    Path("photos/1.png").write_bytes(encoded(1))
    assert len(load_images("photos")["train"]) == 1


def test_a_launchers_processes_share_their_held_out_splits(monkeypatch):
    shards, files = write_shards("shards", "declared"), []
    for file in sorted(Path(shards).rglob("train*"))[:1]:
        file.rename(file.with_name(file.name.replace("train", "validation")))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        files.append(load_images(shards, streaming=True)["validation"].cache_files)
    assert files[0] == files[1] != []


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["plain", "tar"])
def test_local_shards_are_read_without_the_network(kind, streaming, monkeypatch):
    attempts = []

    def refuse(*address):
        attempts.append(address)  # `datasets` would swallow the error
        raise OSError("this test has no network")

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    splits = load_images(write_shards("shards", kind, shades=range(100, 140), num_shards=2), streaming=streaming)
    assert sum(1 for split in splits.values() for _ in split) == 40
    assert attempts == []


@pytest.mark.parametrize("kind", ["plain", "tar"])
def test_a_shard_that_changed_is_read_again(kind):
    for count in (4, 6):
        write_shards("shards", kind, shades=range(118, 118 + count), num_shards=1)
        assert len(load_images("shards", validation_fraction=0)["train"]) == count
