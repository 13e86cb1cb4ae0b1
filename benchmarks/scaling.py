"""Each command's time and peak memory on a folder of images, and on ten times as many.

python benchmarks/scaling.py DATA

DATA has at least 9,000 labelled training images. The model is small, so that what grows with the data shows.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

from turns import apart, arguments, peak_megabytes, print_hardware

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
    parser = arguments(__doc__)
    parser.add_argument("data")
    options = parser.parse_args()
    print_hardware()
    print(f"\n| {COUNTS[0]:,}, then {COUNTS[1]:,} images | Seconds | Ratio | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        apart(write_folders, options.data, Path(root))
        for command in COMMANDS:
            (few, least), (many, most) = (apart(measure, command, Path(root, str(count))) for count in COUNTS)
            print(f"| `{command.split()[0]}` | {few:.1f}, {many:.1f} | {many / few:.1f} | {least:.0f}, {most:.0f} |")


if __name__ == "__main__":
    main()
