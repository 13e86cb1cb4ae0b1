"""Run the exported model in this folder. It needs NumPy, Pillow, and onnxruntime or openvino.

    python predict.py IMAGE_OR_FOLDER...

Each image gets a line of JSON. In your own program: `from predict import predict`.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

HERE = Path(__file__).parent
Record = dict[str, Any]


@cache
def settings() -> Record:
    parts = (json.loads((HERE / f"{name}_config.json").read_bytes()) for name in ("preprocessor", "export"))
    return {name: value for part in parts for name, value in part.items()}


@cache
def engine() -> Callable[[Record], Any]:
    """Both runtimes start with their telemetry off."""
    if settings()["runtime"] == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(HERE / "model.onnx", providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    compiled = openvino.Core().compile_model(HERE / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: compiled(inputs).to_tuple()


def read(file: Any) -> np.ndarray:
    """(channels, height, width), upright, on white: bytes, or floats from 0 to 1 for a deeper image."""
    image, channels = ImageOps.exif_transpose(Image.open(file)), settings()["num_channels"]
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
        if not -1e-3 < deep.min() <= deep.max() < 1 + 1e-3:
            raise ValueError("its values have no known range")
        return np.stack([deep] * channels)
    if channels not in (1, 3):
        return np.broadcast_to(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), (channels, *image.size[::-1]))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"))).transpose(2, 0, 1)


def resampled(pixels: np.ndarray, length: int, is_cubic: bool) -> np.ndarray:
    """Bytes along their last axis, with PyTorch's 16-bit weights. Pillow's finer ones can move a score by 0.02."""
    step = pixels.shape[-1] / length
    spread, taps = max(step, 1), []
    for centre in (np.arange(length) + 0.5) * step:
        reach = spread * (1 + is_cubic)
        first, end = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), pixels.shape[-1])
        x = np.abs(np.arange(first, end) + 0.5 - centre) / spread
        cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
        weights = cubic if is_cubic else np.maximum(1 - x, 0)
        taps.append((first, end, weights / weights.sum()))
    largest = max(weights.max() for *_, weights in taps)
    one = 2 ** next((bits for bits in range(22) if int(0.5 + largest * 2 ** (bits + 1)) >= 2**15), 22)
    sums = [pixels[..., first:end] @ np.trunc(each * one + np.copysign(0.5, each)) for first, end, each in taps]
    return np.floor(np.stack(sums, -1) / one + 0.5).clip(0, 255).astype(np.uint8)


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    if pixels.shape[1:] == (height, width):
        return pixels
    if pixels.dtype == np.uint8 and settings()["resample"] in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        is_cubic = settings()["resample"] == Image.Resampling.BICUBIC
        return resampled(resampled(pixels, width, is_cubic).swapaxes(1, 2), height, is_cubic).swapaxes(1, 2)
    return np.array([Image.fromarray(each).resize((width, height), settings()["resample"]) for each in pixels])


def framed(pixels: np.ndarray) -> np.ndarray:
    """Resized and cropped as in training."""
    given, (height, width) = settings(), pixels.shape[1:]
    size, short, long = given["size"] if given.get("do_resize", True) else {}, min(height, width), max(height, width)
    if given.get("rescale_first") and pixels.dtype == np.uint8:
        pixels = pixels / np.float32(255)
    if "shortest_edge" in size:
        edge = min(size["shortest_edge"], size.get("longest_edge", np.inf) * short / long)
        sides = (short, long) if round(edge) == short else (max(1, round(edge)), int(edge * long / short))
        pixels = resized(pixels, *(sides if height <= width else sides[::-1]))
    elif size:
        pixels = resized(pixels, size["height"], size["width"])
    for axis, name in ((1, "height"), (2, "width")) if given.get("do_center_crop") else ():
        side, kept = pixels.shape[axis], given["crop_size"][name]
        start = kept + (round if given["round_crop"] else int)((side - kept) / 2)
        padded = np.pad(pixels, [(kept * (each == axis),) * 2 for each in range(3)])
        pixels = padded.take(range(start, start + kept), axis)
    return resized(pixels, *given["graph_size"]) if given["graph_size"] else pixels


def run(frame: np.ndarray) -> Record:
    """The model's outputs for one framed image."""
    given = settings()
    if "palette" in given:
        colors = frame.reshape(len(frame), -1).T * (1.0 if frame.dtype == np.uint8 else 255.0)
        inputs = {"input_ids": np.square(colors[:, None] - given["palette"]).sum(-1).argmin(-1)}
    else:
        values = frame * given["rescale_factor"] if given["do_rescale"] and frame.dtype == np.uint8 else frame
        if given["do_normalize"]:
            values = ((values.T - given["image_mean"]) / given["image_std"]).T
        inputs = {"pixel_values": values.astype(np.float32), "pixel_mask": np.ones(frame.shape[1:], bool)}
    outputs = engine()({name: np.ascontiguousarray(inputs[name][None]) for name in given["inputs"]})
    return {name: value[0] for name, value in zip(given["outputs"], outputs, strict=True)}


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


def as_image(pixels: np.ndarray) -> Image.Image:
    pixels = pixels if pixels.dtype == np.uint8 else (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) < 3 else pixels[:3].transpose(1, 2, 0))


def classification(pixels: np.ndarray, top_k: int = 5, **_: Any) -> Record:
    outputs, names, is_multi_label = run(framed(pixels)), settings()["labels"], settings()["is_multi_label"]
    scores = np.exp(-np.logaddexp(0, -outputs["logits"])) if is_multi_label else softmax(outputs["logits"])
    best = [{"label": names[i], "score": float(scores[i])} for i in np.argsort(-scores, kind="stable")[:top_k]]
    unfamiliar = bool(outputs["unfamiliar"]) if "unfamiliar" in outputs else None
    labels = {"labels": {names[i]: float(scores[i]) for i in np.flatnonzero(scores > 0.5)}} if is_multi_label else {}
    return {**best[0], "top_k": best, "unfamiliar": unfamiliar, **labels}


def segmentation(pixels: np.ndarray, **_: Any) -> Record:
    if settings()["do_center_crop"]:
        raise ValueError("the model crops the centre, so its mask would not cover the image")
    names, colors, size = settings()["labels"], np.array(settings()["colors"], np.uint8), pixels.shape[:0:-1]
    best, ids = np.full(pixels.shape[1:], -np.inf, np.float32), np.zeros(pixels.shape[1:], np.uint16)
    for index, logits in enumerate(map(Image.fromarray, run(framed(pixels))["logits"])):
        whole = np.asarray(
            logits.transform(size, Image.Transform.EXTENT, (0, 0, *logits.size), Image.Resampling.BILINEAR)
        )
        ids[whole > best], best = index, np.maximum(best, whole)
    mask = Image.fromarray(ids if len(names) > 256 else ids.astype(np.uint8))
    if len(names) <= 256:
        mask.putpalette(colors.tobytes())
    shares = {names[i]: area / ids.size for i, area in enumerate(np.bincount(ids.ravel()).tolist()) if area}
    overlay = Image.blend(as_image(pixels).convert("RGB"), Image.fromarray(colors[ids]), 0.55)
    return {"shares": shares, "mask": mask, "overlay": overlay}


def detection(pixels: np.ndarray, threshold: float = 0.5, **_: Any) -> Record:
    outputs, names = run(framed(pixels)), settings()["labels"]
    scores, (centres, sizes) = softmax(outputs["logits"])[:, :-1], np.hsplit(outputs["pred_boxes"].astype(float), 2)
    boxes = (np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1) * (pixels.shape[:0:-1] * 2)).round(1)
    found = [
        {"label": names[each.argmax()], "score": float(each.max()), "box": box.tolist()}
        for each, box in zip(scores, boxes, strict=True)
        if each.max() > threshold
    ]
    return {"objects": sorted(found, key=lambda each: -each["score"])}


def restoration(pixels: np.ndarray, **_: Any) -> Record:
    """In tiles, each of which counts for less towards its edge."""
    (tile, _width), scale, (height, width) = settings()["graph_size"], settings()["scale"], pixels.shape[1:]
    pixels = np.pad(pixels, [(0, 0), (0, max(0, tile - height)), (0, max(0, tile - width))], "edge")
    stride, side = max(1, round(tile * (1 - settings()["tile_overlap"]))), tile * scale
    tops, lefts = ([*range(0, length - tile, stride), length - tile] for length in pixels.shape[1:])
    taper = np.outer(*[np.sin(np.linspace(0, np.pi, side + 2)[1:-1]) ** 2] * 2)
    sums = np.zeros((len(pixels) + 1, pixels.shape[1] * scale, pixels.shape[2] * scale), np.float32)
    for top, left in ((top, left) for top in tops for left in lefts):
        restored = run(pixels[:, top : top + tile, left : left + tile])["reconstruction"]
        sums[:, top * scale :, left * scale :][:, :side, :side] += [*restored * taper, taper]
    image = as_image((sums[:-1] / sums[-1])[:, : height * scale, : width * scale])
    return {"restoration": settings()["restoration"], "width": image.width, "height": image.height, "output": image}


def embedding(pixels: np.ndarray, gallery: Any = None, top_k: int = 10, **_: Any) -> Record:
    """`gallery` holds such embeddings by file name."""
    outputs = run(framed(pixels))
    vector = outputs["embeddings" if "embeddings" in outputs else "pooler_output"]
    if not gallery:
        return {"embedding": vector.tolist()}
    cosines = {name: vector @ each / np.linalg.norm(vector) / np.linalg.norm(each) for name, each in gallery.items()}
    nearest = sorted(cosines, key=lambda name: -cosines[name])[:top_k]
    return {"matches": [{"path": name, "similarity": float(cosines[name])} for name in nearest]}


TASKS: dict[str | None, Callable[..., Record]] = {
    "classification": classification,
    "segmentation": segmentation,
    "detection": detection,
    "restoration": restoration,
    "reid": embedding,
    None: embedding,
}


def predict(file: Any, **options: Any) -> Record:
    """For a path or an open file. A mask or a restored image in the result is a Pillow image."""
    return TASKS[settings()["task"]](read(file), **options)


def images_in(path: Path) -> list[Path]:
    known = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN} | {".heic"}
    files = (file for file in sorted(path.rglob("*")) if "/." not in f"/{file.relative_to(path).as_posix()}")
    return [file for file in files if file.suffix.lower() in known] if path.is_dir() else [path]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--top_k", type=int, help="how many classes (5) or matches (10) to give")
    parser.add_argument("--threshold", type=float, help="the least score of a detected object (0.5)")
    parser.add_argument("--gallery", type=Path, help="rank this folder's images by their embeddings")
    parser.add_argument("--output_dir", type=Path, default=Path("predictions"), help="for results that are images")
    options, status = vars(parser.parse_args()), 0
    with suppress(ImportError):
        __import__("pillow_heif").register_heif_opener()
    files = list(dict.fromkeys(file for path in options["paths"] for file in images_in(path)))
    if not files or options.get("top_k", 1) < 1:
        parser.error("top_k must be at least 1" if files else "no images were found")
    if "gallery" in options:
        options["gallery"] = {str(file): embedding(read(file))["embedding"] for file in images_in(options["gallery"])}
    root = os.path.commonpath([file.absolute().parent.resolve() for file in files])
    names = [(file.absolute().parent.resolve() / file.name).relative_to(root) for file in files]
    stems = [name.with_suffix("") for name in names]
    for file, stem in zip(files, stems if len(set(stems)) == len(stems) else names, strict=True):
        try:
            record = predict(file, **options)
            for key, suffix in settings()["suffixes"].items():
                if key in record:
                    if (target := options["output_dir"] / f"{stem}{suffix}").exists() and any(
                        map(target.samefile, files)
                    ):
                        raise ValueError(f"its result would replace the input {target}")
                    target.parent.mkdir(parents=True, exist_ok=True)
                    record[key].save(target)
                    record[key] = str(target)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            record, status = {"error": f"{file}: {error}"}, 1
        print(json.dumps({"path": str(file), **record}), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
