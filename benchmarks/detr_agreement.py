"""DETR beside transformers' on the same weights: outputs, loss, average precision and speed.

python benchmarks/detr_agreement.py DATA

DATA has COCO's layout: val2017/ and annotations/instances_val2017.json. The reference AP uses transformers and
pycocotools alone, so it also checks our reader and our metric.
"""

import contextlib
import io
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import make_parser, print_hardware, print_table, run_in_subprocess, time_contenders
from transformers import DetrForObjectDetection, DetrImageProcessor

from hf_vit_igpt import QueryDETRForObjectDetection, evaluate, optimize

MODEL = "facebook/detr-resnet-50"
NUM_COMPARED = 6


def load_coco(data):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(data / "annotations/instances_val2017.json")
    folder = data / "val2017"
    photos = {image_id: Image.open(folder / image["file_name"]).convert("RGB") for image_id, image in coco.imgs.items()}
    return coco, photos


@torch.inference_mode()
def largest_differences(data):
    coco, photos = load_coco(data)
    processor = DetrImageProcessor.from_pretrained(MODEL)
    models = [
        model_class.from_pretrained(MODEL) for model_class in (QueryDETRForObjectDetection, DetrForObjectDetection)
    ]
    largest = dict.fromkeys(("logits", "pred_boxes", "loss"), 0.0)
    for batch in torch.tensor(list(photos)[:NUM_COMPARED]).split([1, 2, NUM_COMPARED - 3]):
        annotations = [{"image_id": image_id, "annotations": coco.imgToAnns[image_id]} for image_id in batch.tolist()]
        inputs = processor(
            [photos[image_id] for image_id in batch.tolist()], annotations=annotations, return_tensors="pt"
        )
        ours, stock = (model(**inputs) for model in models)
        largest = {name: max(value, float((ours[name] - stock[name]).abs().max())) for name, value in largest.items()}
    return largest


@torch.inference_mode()
def stock_average_precision(data):
    coco, photos = load_coco(data)
    processor = DetrImageProcessor.from_pretrained(MODEL)
    model = DetrForObjectDetection.from_pretrained(MODEL)
    results = []
    for image_id, photo in photos.items():
        outputs = model(**processor(photo, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])
        found["boxes"][:, 2:] -= found["boxes"][:, :2]  # COCO wants the width and the height
        for score, label, box in zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True):
            results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})
    with contextlib.redirect_stdout(io.StringIO()):
        run = COCOeval(coco, coco.loadRes(results), "bbox")
        run.evaluate()
        run.accumulate()
        run.summarize()
    return run.stats[0]


def set_up(model_class, mode, data):
    model = model_class.from_pretrained(MODEL)
    model = optimize(model, mode) if mode else model
    _, photos = load_coco(data)
    first_photo = next(iter(photos.values()))
    inputs = DetrImageProcessor.from_pretrained(MODEL)(first_photo, return_tensors="pt")
    return torch.inference_mode()(lambda _: model(**inputs).logits)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("agreement", "speed"))
    options = parser.parse_args()
    print_hardware()
    if options.only != "speed":
        differences = run_in_subprocess(largest_differences, options.data)
        print(f"Largest differences in batches of 1, 2 and 3 photos: {differences}")
        print(f"AP of transformers: {run_in_subprocess(stock_average_precision, options.data):.4f}")
        print(f"AP of ours: {run_in_subprocess(evaluate, MODEL, options.data)['map']:.4f}")
    if options.only != "agreement":
        contenders = {
            "transformers": partial(set_up, DetrForObjectDetection, None, options.data),
            "ours": partial(set_up, QueryDETRForObjectDetection, None, options.data),
            "ours, fast": partial(set_up, QueryDETRForObjectDetection, "fast", options.data),
        }
        for _, results in time_contenders(contenders, [1], options.rounds):
            print_table("One photo with a short side of 800", results, "transformers")


if __name__ == "__main__":
    main()
