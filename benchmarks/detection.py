"""The default detector's scores and time, beside DETR at equal time, and on mosaics of the same images.

python benchmarks/detection.py DATA --output_dir DIR [--runs default detr mosaic mosaic_trained]

DATA has boxes and a test split. The runs keep their models in DIR, so that they can be given one at a time:

- default: `train detection` with no flag.
- detr: the shipped DETR recipe, whose time limit is the default run's time.
- mosaic: the default run's model, on mosaics of the test images.
- mosaic_trained: `train detection` with no flag, on mosaics of every split.

With --time_limit, both detectors get that many seconds. Every run starts with an empty token cache.
A mosaic leaves out the images that do not fill it, so choose --side to suit the test split.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import yaml
from PIL import Image

from hf_vit_igpt import evaluate, load_images, train
from hf_vit_igpt.data.objects import object_classes

DETR_RECIPE = Path(__file__).parents[1] / "training_scripts/recipes/bccd-detection.yaml"
RUNS = ("default", "detr", "mosaic", "mosaic_trained")
SCORES = ("map", "map_50", "precision", "recall", "threshold")


def write_mosaics(dataset, folder, side, max_mosaics=None):
    """Grids of side x side images with a COCO file. Each image is resized to the first one's size."""
    folder.mkdir(parents=True, exist_ok=True)
    width, height = dataset[0]["image"].size
    images, annotations = [], []
    for number in range(len(dataset) // side**2)[:max_mosaics]:
        mosaic = Image.new("RGB", (side * width, side * height))
        for cell in range(side**2):
            row = dataset[number * side**2 + cell]
            x, y = cell % side * width, cell // side * height
            zoom_x, zoom_y = width / row["image"].width, height / row["image"].height
            mosaic.paste(row["image"].resize((width, height)), (x, y))
            objects = row["objects"]
            for box, label, is_crowd in zip(objects["xyxy"], objects["label"], objects["crowd"], strict=True):
                left, top, right, bottom = box
                xywh = [x + left * zoom_x, y + top * zoom_y, (right - left) * zoom_x, (bottom - top) * zoom_y]
                annotation = {"image_id": number, "category_id": label, "bbox": xywh, "iscrowd": int(is_crowd)}
                annotations.append({"id": len(annotations) + 1, **annotation})
        mosaic.save(folder / f"{number}.jpg", quality=95, subsampling=0)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": mosaic.width, "height": mosaic.height})
    categories = [{"id": index, "name": name} for index, name in enumerate(object_classes(dataset))]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "_annotations.coco.json").write_text(json.dumps(coco))


def train_and_test(data, folder, **options):
    return train("detection", data, folder, overwrite_output_dir=True, disable_tqdm=True, **options).scores["test"]


def run_benchmark(name, args):
    folder = args.output_dir
    if name == "default":
        options = {"time_limit": args.time_limit} if args.time_limit else {}
        return train_and_test(args.data, folder / name, **options)
    if name == "detr":
        recipe = yaml.safe_load(DETR_RECIPE.read_text())
        options = {key: value for key, value in recipe.items() if key not in ("num_train_epochs", "eval_steps")}
        options |= {key: float(value) for key, value in options.items() if key.endswith("learning_rate")}
        seconds = args.time_limit or json.loads((folder / "default.json").read_text())["seconds"]
        return train_and_test(args.data, folder / name, time_limit=seconds, auto_bf16=True, **options)

    splits = load_images(args.data, target="boxes")
    mosaics = folder / f"mosaics-{args.side}"
    write_mosaics(splits["test"], mosaics / "test", args.side)
    if name == "mosaic":
        return evaluate(folder / "default", mosaics / "test", report_dir=folder / "mosaic-report")
    write_mosaics(splits["train"], mosaics / "train", args.side)
    write_mosaics(splits["validation"], mosaics / "validation", args.side, max_mosaics=1)
    return train_and_test(mosaics, folder / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--side", type=int, default=6, help="images along each side of a mosaic")
    parser.add_argument("--time_limit", type=float, help="seconds for the default run, and so for DETR")
    parser.add_argument("--cpu_time", action="store_true", help="count CPU time, for one thread on a busy machine")
    args = parser.parse_args()

    clock = time.process_time if args.cpu_time else time.monotonic
    for name in args.runs:
        started = clock()
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", cache),
            mock.patch("time.monotonic", clock),  # a time limit reads this clock
        ):
            scores = run_benchmark(name, args)
        record = {"run": name, "seconds": round(clock() - started), **{key: scores[key] for key in SCORES}}
        (args.output_dir / f"{name}.json").write_text(json.dumps(record))
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
