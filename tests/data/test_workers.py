"""Reading images in other processes, and at a reduced size."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Array2D, Dataset, Features
from PIL import Image, ImageOps
from tiny import smooth_image, vit_config, vit_processor
from torch.utils.data import DataLoader

from hf_vit_igpt import InputError, PatchViTImageProcessor, Predictor, evaluate, probe, train
from hf_vit_igpt.data import workers
from hf_vit_igpt.data.augmentation import Augmentation
from hf_vit_igpt.data.rows import Example, ImageRows
from hf_vit_igpt.models.images import read_image
from hf_vit_igpt.tasks.base.data import TaskData

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_the_hardware_decides_how_many(monkeypatch):
    def counts(cores, num_images=10_000):
        monkeypatch.setattr(workers, "cpu_count", lambda: cores)
        return [workers.default_num_workers(device, num_images) for device in (CPU, GPU)]

    monkeypatch.setattr(workers, "_default_start_method", lambda: "fork")
    assert [counts(1), counts(2), counts(16), counts(16, num_images=50)] == [[0, 0], [0, 1], [2, 8], [0, 0]]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert counts(16) == [0, 3]
    monkeypatch.setattr(workers, "_default_start_method", lambda: "spawn")
    assert counts(16) == [0, 0]  # this program is no command of ours


@pytest.mark.slow
def test_a_spawned_worker_reads_arrays_keeps_the_pixel_limit_and_outlives_signals(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 123)
    arrays = Dataset.from_dict({"image": [np.full((8, 8), 9)]}, Features(image=Array2D((8, 8), "uint8")))
    Image.new("L", (20, 20)).save("large.png")
    rows = torch.utils.data.ConcatDataset([ImageRows(arrays), [Example("large.png", None, None, 0, False, 1)]])
    collate = (task_data := TaskData(vit_config(), vit_processor())).collate_inputs
    batches = iter(
        DataLoader(rows, collate_fn=collate, num_workers=1, multiprocessing_context=workers.worker_context(1, "spawn"))
    )
    (worker,) = batches._workers
    for number in (signal.SIGINT, signal.SIGTERM):  # while it is still importing
        os.kill(worker.pid, number)
    torch.testing.assert_close(next(batches), task_data.collate_inputs([rows[0]]))
    with (
        pytest.raises(InputError, match=r"^cannot read large.png: it has more than 246 pixels$"),
        workers.unwrap_worker_errors(),
    ):
        next(batches)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_batches_take_no_room_in_dev_shm():
    """Docker gives it 64 MB."""

    def collate(rows):
        images = torch.arange(24_000.0).view(2, 3, 40, 100).add(rows[0]).to(memory_format=torch.channels_last)
        return {"images": images, "view": images[1, 1:].bfloat16(), "label": torch.tensor(rows), "none": torch.ones(0)}

    def count_mapped_files():
        return Path("/proc/self/maps").read_text().count("/dev/shm/torch")

    before = count_mapped_files()
    batches = list(workers.read_batches(range(4), 1, collate, "Reading", CPU, num_workers=2))
    assert count_mapped_files() <= before
    torch.testing.assert_close(batches, [collate([row]) for row in range(4)], check_stride=True)


def test_a_worker_can_still_be_terminated():
    context = workers.worker_context(1, "fork")
    (worker := context.Process(target=signal.pause, daemon=True)).start()
    worker.terminate()
    worker.join(30)
    assert worker not in multiprocessing.active_children()


@pytest.mark.parametrize("function", [evaluate, probe])
def test_scores_do_not_depend_on_workers(classifier, shades, function):
    assert function(classifier, shades, dataloader_num_workers=2) == function(classifier, shades)


def test_training_decodes_a_large_jpeg_at_a_reduced_size():
    smooth_image(0).convert("RGB").resize((400, 320), Image.Resampling.BICUBIC).save("large.jpg")
    image, processor = {"bytes": Path("large.jpg").read_bytes(), "path": None}, vit_processor().replace(size=32)
    whole, cropping = (TaskData(vit_config(), processor, Augmentation(min_crop_area=area)) for area in (1, 0.3))
    assert [each.augmenter.read(image).shape[1:] for each in (whole, cropping)] == [(40, 50), (80, 100)]
    trained, scored = (whole.resize_and_crop(Example(image, None, None, 0, training, 1)) for training in (True, False))
    assert torch.equal(scored, processor.resize_and_crop(read_image("large.jpg")))
    assert (trained.float() - scored).abs().mean() < 2


def test_a_subclass_that_reads_its_own_images_is_asked(classifier):
    class Inverting(PatchViTImageProcessor):
        def read(self, image):
            return 255 - super().read(image)

    plain, image = Predictor(classifier), smooth_image(0).convert("RGB")
    own = Inverting.from_dict(plain.processor.to_dict())
    assert Predictor(plain.model, processor=own)(image).score == pytest.approx(plain(ImageOps.invert(image)).score)
    assert torch.equal(TaskData(plain.model.config, own).augmenter.read(image), own.read(image))


def test_no_pass_of_a_run_starts_workers_against_the_flag(monkeypatch, classifier, shades):
    monkeypatch.setattr(workers, "default_num_workers", lambda *_: pytest.fail("the hardware was asked"))
    train("classification", shades, model=classifier, teacher=classifier, time_limit=1, dataloader_num_workers=0)
