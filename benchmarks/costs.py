"""What a command costs beside its model: a cold start, a stream of frames, a report on large photos, and many classes.

python benchmarks/costs.py [cold-start] [stream] [report] [classes]

Times are CPU seconds, so run this with OMP_NUM_THREADS=1. But for the cold start, the models are tiny and the images
are made up, so that what grows with the data shows.
"""

import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from timing import make_parser, peak_megabytes, print_hardware, run_in_subprocess

from hf_vit_igpt import Predictor
from hf_vit_igpt.cli.main import main as run_command
from hf_vit_igpt.hub.loading import resolve_model_path

COLD_START_MODEL = "google/vit-base-patch16-224"
STOCK_PROGRAM = """
import sys
from transformers import pipeline
print(pipeline("image-classification", sys.argv[1], device="cpu")(sys.argv[2]))
"""
TINY_MODEL = "--model vit-nano --hidden_size 32 --num_hidden_layers 1 --image_size 16"
HEAD_FLAGS = "--method head --group_by duplicates"  # or the encoder that finds look-alikes would take all the time
NUM_FRAMES = 200, 2000
PHOTO_SIZE = 5472, 3648
NUM_PHOTOS = 30
NUM_CLASSES = 1000, 5000
IMAGES_PER_CLASS = 2


def smooth_noise(size, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def write_class_folders(root, num_classes, images_per_class, size=(16, 16)):
    for index in range(num_classes * images_per_class):
        folder = root / f"class{index % num_classes}"
        folder.mkdir(parents=True, exist_ok=True)
        smooth_noise(size, index).save(folder / f"{index}.jpg")


def _measure_here(command):
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as log:
        status = run_command(command.split())
    assert not status, log.getvalue()
    return time.process_time() - started, peak_megabytes()


def measure(command):
    """CPU seconds and peak megabytes, in a fresh process that has the libraries imported."""
    return run_in_subprocess(_measure_here, command)


def train_tiny_classifier(root):
    write_class_folders(root / "small", 10, 4)
    measure(f"train classification {TINY_MODEL} --max_steps 1 --data {root}/small --output_dir {root}/tiny")
    return root / "tiny"


def measure_process(*arguments):
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, arguments
    return usage.ru_utime + usage.ru_stime


def cold_start(root, rounds):
    model = resolve_model_path(f"{COLD_START_MODEL}@main")  # a local folder, so that no round waits for the Hub
    photo = root / "photo.jpg"
    smooth_noise((1600, 1200), 0).save(photo)
    seconds = []
    for _ in range(1 + rounds):  # the first round fills the caches of the disk and of Python
        stock = measure_process("-c", STOCK_PROGRAM, model, photo)
        ours = measure_process("-m", "hf_vit_igpt", "predict", model, photo)
        seconds.append((ours, stock, ours / stock))
    ours, stock, ratio = map(statistics.median, zip(*seconds[1:], strict=True))
    print(f"predict on one photo: {ours:.2f} s, and the stock pipeline {stock:.2f} s; the ratio is {ratio:.2f}")


def _stream_frames(model, num_results):
    num_read = 0

    def camera():
        nonlocal num_read
        while True:
            num_read += 1
            yield np.full((480, 640, 3), num_read % 256, np.uint8)

    results = itertools.islice(Predictor(model).stream(camera()), num_results)
    max_ahead = max(num_read - num_done for num_done, _ in enumerate(results))
    return max_ahead, peak_megabytes()


def stream(root, rounds):
    model = train_tiny_classifier(root)
    for num_frames in NUM_FRAMES:
        max_ahead, peak = run_in_subprocess(_stream_frames, model, num_frames)
        print(f"{num_frames:,} frames of an endless stream: at most {max_ahead} read ahead, {peak:,.0f} MB")


def report(root, rounds):
    model = train_tiny_classifier(root)
    run_in_subprocess(write_class_folders, root / "photos", 10, NUM_PHOTOS // 10, PHOTO_SIZE)
    _, alone = measure(f"evaluate {model} --data {root}/photos")
    _, with_report = measure(f"evaluate {model} --data {root}/photos --report_dir {root}/report")
    print(f"evaluate on {NUM_PHOTOS} photos of 20 megapixels: {alone:,.0f} MB, and {with_report:,.0f} MB with a report")


def classes(root, rounds):
    backbone = train_tiny_classifier(root)
    for count in NUM_CLASSES:
        write_class_folders(root / f"data{count}", count, IMAGES_PER_CLASS)
    commands = {  # "#" stands for the number of classes
        "train, from scratch": f"train classification {TINY_MODEL} --num_train_epochs 1 --output_dir {root}/scratch#",
        "evaluate, with a report": f"evaluate {root}/scratch# --report_dir {root}/report#",
        "train, a head with folds": f"train classification --model {backbone} {HEAD_FLAGS} --output_dir {root}/head#",
    }
    print(f"| {NUM_CLASSES[0]:,} classes, then {NUM_CLASSES[1]:,} | CPU seconds | Ratio | Peak MB |\n|---|---|---|---|")
    for name, command in commands.items():
        command = f"{command} --data {root}/data#"
        (few_seconds, few_peak), (seconds, peak) = (measure(command.replace("#", str(count))) for count in NUM_CLASSES)
        cells = [f"{few_seconds:.1f}, {seconds:.1f}", f"{seconds / few_seconds:.1f}", f"{few_peak:,.0f}, {peak:,.0f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


BENCHMARKS = {"cold-start": cold_start, "stream": stream, "report": report, "classes": classes}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    options = parser.parse_args()
    print_hardware()
    for name in options.names:
        with tempfile.TemporaryDirectory() as root:
            BENCHMARKS[name](Path(root), options.rounds)


if __name__ == "__main__":
    main()
