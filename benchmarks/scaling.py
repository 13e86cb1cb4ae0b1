"""Each command's time and peak memory on a folder of images, and on ten times as many.

python benchmarks/scaling.py DATA

DATA has at least 9,000 labelled training images. The model is small, so that what grows with the data shows.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

from timing import make_parser, peak_megabytes, print_hardware, run_in_subprocess

from hf_vit_igpt import load_images
from hf_vit_igpt.cli.main import main as run_command

COUNTS = 900, 9000
COMMANDS = (
    "train classification --model vit-nano --num_train_epochs 1 --data {0}/photos --output_dir {0}/run",
    "evaluate {0}/run --data {0}/photos",
    "predict {0}/run {0}/photos",
    "embed {0}/run {0}/photos --output {0}/vectors.parquet",
)


def write_folders(source, root):
    rows = load_images(source, validation_fraction=0)["train"].shuffle(seed=0)
    for count in COUNTS:
        for index, row in enumerate(rows.take(count)):
            path = root / str(count) / "photos" / f"class{row['label']}" / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            row["image"].save(path)


def measure(command, folder):
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as log:
        status = run_command([word.format(folder) for word in command.split()])
    assert not status, log.getvalue()
    return time.perf_counter() - began, peak_megabytes()


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data")
    options = parser.parse_args()
    print_hardware()
    print(f"\n| {COUNTS[0]:,}, then {COUNTS[1]:,} images | Seconds | Ratio | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        run_in_subprocess(write_folders, options.data, Path(root))
        for command in COMMANDS:
            small_seconds, small_peak = run_in_subprocess(measure, command, Path(root, str(COUNTS[0])))
            large_seconds, large_peak = run_in_subprocess(measure, command, Path(root, str(COUNTS[1])))
            cells = [
                f"`{command.split()[0]}`",
                f"{small_seconds:.1f}, {large_seconds:.1f}",
                f"{large_seconds / small_seconds:.1f}",
                f"{small_peak:.0f}, {large_peak:.0f}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
