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
from transformers import DetrForObjectDetection, DetrImageProcessor
from turns import apart, arguments, print_hardware, print_table, race

from hf_vit_igpt import QueryDETRForObjectDetection, evaluate, optimize

MODEL = "facebook/detr-resnet-50"
NUM_COMPARED = 6
quietly = partial(contextlib.redirect_stdout, io.StringIO())


def read(data):
    with quietly():
        coco = COCO(data / "annotations/instances_val2017.json")
    return coco, {
        number: Image.open(data / "val2017" / image["file_name"]).convert("RGB") for number, image in coco.imgs.items()
    }


@torch.inference_mode()
def largest_differences(data):
    (coco, photos), processor = read(data), DetrImageProcessor.from_pretrained(MODEL)
    models = [kind.from_pretrained(MODEL) for kind in (QueryDETRForObjectDetection, DetrForObjectDetection)]
    largest = dict.fromkeys(("logits", "pred_boxes", "loss"), 0.0)
    for batch in torch.tensor(list(photos)[:NUM_COMPARED]).split([1, 2, NUM_COMPARED - 3]):
        annotations = [{"image_id": number, "annotations": coco.imgToAnns[number]} for number in batch.tolist()]
        inputs = processor([photos[number] for number in batch.tolist()], annotations=annotations, return_tensors="pt")
        ours, stock = (model(**inputs) for model in models)
        largest = {name: max(value, float((ours[name] - stock[name]).abs().max())) for name, value in largest.items()}
    return largest


@torch.inference_mode()
def stock_average_precision(data):
    (coco, photos), processor = read(data), DetrImageProcessor.from_pretrained(MODEL)
    model, results = DetrForObjectDetection.from_pretrained(MODEL), []
    for number, photo in photos.items():
        outputs = model(**processor(photo, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])
        found["boxes"][:, 2:] -= found["boxes"][:, :2]
        for score, label, box in zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True):
            results.append({"image_id": number, "category_id": label, "bbox": box, "score": score})
    with quietly():
        run = COCOeval(coco, coco.loadRes(results), "bbox")
        run.evaluate()
        run.accumulate()
        run.summarize()
    return run.stats[0]


def on_a_photo(model_class, mode, data):
    model = model_class.from_pretrained(MODEL)
    model = optimize(model, mode) if mode else model
    inputs = DetrImageProcessor.from_pretrained(MODEL)(next(iter(read(data)[1].values())), return_tensors="pt")
    return torch.inference_mode()(lambda _: model(**inputs).logits)


def main():
    parser = arguments(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("agreement", "speed"))
    options = parser.parse_args()
    print_hardware()
    if options.only != "speed":
        print(f"Largest differences in batches of 1, 2 and 3 photos: {apart(largest_differences, options.data)}")
        print(f"AP of transformers: {apart(stock_average_precision, options.data):.4f}")
        print(f"AP of ours: {apart(evaluate, MODEL, options.data)['map']:.4f}")
    if options.only != "agreement":
        contenders = {
            "transformers": partial(on_a_photo, DetrForObjectDetection, None, options.data),
            "ours": partial(on_a_photo, QueryDETRForObjectDetection, None, options.data),
            "ours, fast": partial(on_a_photo, QueryDETRForObjectDetection, "fast", options.data),
        }
        for _, results in race(contenders, [1], options.turns):
            print_table("One photo with a short side of 800", results, "transformers")


if __name__ == "__main__":
    main()
