"""Run the exported model in this folder. It needs NumPy, Pillow, and onnxruntime or openvino.

    python predict.py IMAGE_OR_FOLDER...

Each image gets a line of JSON. In your own program: `from predict import predict`.
HEIC files also need pillow-heif, and some TIFF files need tifffile and imagecodecs.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..models.box_merging import choose_tried_tiles, find_objects, prefers_tiles
from ..models.image_files import check_finite, decode_file, resize_rgba, to_model_pixels, to_rgba_pixels

HERE = Path(__file__).parent
SETTINGS_NAME = "export_config.json"
# Lists the files of a folder that are results, one JSON string a line. `hf-vit-igpt predict` keeps the same list.
MANIFEST = ".hf-vit-igpt-files"

Record = dict[str, Any]
Arrays = dict[str, np.ndarray]


@cache
def load_settings() -> Record:
    """The processor's settings, the graph's inputs and outputs, and what the postprocessor needs."""
    return json.loads((HERE / SETTINGS_NAME).read_bytes())


@cache
def load_graph() -> Callable[[Arrays], Sequence[np.ndarray]]:
    """Both runtimes start with their telemetry off."""
    if load_settings()["runtime"] == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(HERE / "model.onnx", providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    compiled = openvino.Core().compile_model(HERE / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: compiled(inputs).to_tuple()


# Preprocessing. Images are (channels, height, width): bytes, or floats from 0 to 1 if the file has more than 8 bits.


def read_image(file: Any) -> np.ndarray:
    if isinstance(file, str | os.PathLike):
        with Path(file).open("rb") as opened:
            return read_image(opened)
    settings = load_settings()
    image = decode_file(file)
    check_finite(image.pixels)
    if settings.get("has_alpha"):
        return to_rgba_pixels(image, settings["pixel_ranges"]).transpose(2, 0, 1)
    pixels = to_model_pixels(image, settings["num_channels"], settings["pixel_ranges"], settings["deep_rescale_factor"])
    return pixels.transpose(2, 0, 1)


def filter_weights(distances: np.ndarray, is_cubic: bool) -> np.ndarray:
    """The triangle filter, or Keys' cubic one with a = -0.5, normalised to a sum of 1."""
    x = np.abs(distances)
    if is_cubic:
        inner = (1.5 * x - 2.5) * x * x + 1
        outer = (((x - 5) * x + 8) * x - 4) * -0.5
        weights = np.select([x < 1, x < 2], [inner, outer])
    else:
        weights = np.maximum(1 - x, 0)
    return weights / weights.sum()


def resize_last_axis(pixels: np.ndarray, length: int, is_cubic: bool) -> np.ndarray:
    """Resize bytes with PyTorch's 16-bit fixed-point weights. Pillow's finer ones can move a score by 0.02."""
    step = pixels.shape[-1] / length
    filter_scale = max(step, 1)  # a wider filter antialiases
    radius = 2 * filter_scale if is_cubic else filter_scale
    windows = []
    for centre in (np.arange(length) + 0.5) * step:
        start = max(int(centre - radius + 0.5), 0)
        end = min(int(centre + radius + 0.5), pixels.shape[-1])
        distances = (np.arange(start, end) + 0.5 - centre) / filter_scale
        windows.append((start, end, filter_weights(distances, is_cubic)))

    # Use as many fractional bits as leave the largest weight within an int16.
    largest = max(weights.max() for _, _, weights in windows)
    bits = 0
    while bits < 22 and int(0.5 + largest * 2 ** (bits + 1)) < 2**15:
        bits += 1
    sums = []
    for start, end, weights in windows:
        fixed_point = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
        sums.append(pixels[..., start:end] @ fixed_point)
    return np.floor(np.stack(sums, -1) / 2**bits + 0.5).clip(0, 255).astype(np.uint8)


def resize(pixels: np.ndarray, height: int, width: int, resample: int) -> np.ndarray:
    if pixels.shape[1:] == (height, width):
        return pixels
    if len(pixels) == 4 and load_settings().get("has_alpha") and pixels[3].min() < 255:
        return resize_rgba(pixels.transpose(1, 2, 0), height, width, resample).transpose(2, 0, 1)
    if pixels.dtype == np.uint8 and resample in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        is_cubic = resample == Image.Resampling.BICUBIC
        pixels = resize_last_axis(pixels, width, is_cubic)
        return resize_last_axis(pixels.swapaxes(1, 2), height, is_cubic).swapaxes(1, 2)
    return np.array([Image.fromarray(channel).resize((width, height), resample) for channel in pixels])


def scaled_shape(height: int, width: int, scale: float, max_pixels: int | None) -> tuple[int, int]:
    if max_pixels is not None:
        scale = min(scale, math.sqrt(max_pixels / (height * width)))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resized_shape(height: int, width: int, size: dict[str, int]) -> tuple[int, int]:
    if "height" in size:
        return size["height"], size["width"]
    short, long = sorted((height, width))
    edge = min(size["shortest_edge"], size.get("longest_edge", np.inf) * short / long)
    if round(edge) == short:
        return height, width
    new_short = max(1, round(edge))
    new_long = int(edge * long / short)
    return (new_short, new_long) if height <= width else (new_long, new_short)


def center_crop(pixels: np.ndarray, size: dict[str, int], round_crop: bool) -> np.ndarray:
    """A side that is too short is padded with black."""
    for axis, length in ((1, size["height"]), (2, size["width"])):
        margin = (pixels.shape[axis] - length) / 2
        start = round(margin) if round_crop else int(margin)
        padding = [(0, 0)] * 3
        padding[axis] = (length, length)
        pixels = np.pad(pixels, padding).take(np.arange(length) + length + start, axis)
    return pixels


def rescale_if_first(pixels: np.ndarray) -> np.ndarray:
    settings = load_settings()
    if settings.get("rescale_first") and settings["do_rescale"] and pixels.dtype == np.uint8:
        return pixels * np.float32(settings["rescale_factor"])
    return pixels


def resize_for_tiles(pixels: np.ndarray) -> np.ndarray:
    """The image at the scale of a model that reads tiles."""
    settings = load_settings()
    if settings.get("scale") is None or pixels[0].size <= (settings.get("max_whole_pixels") or 0):
        return resize_and_crop(pixels)
    height, width = scaled_shape(pixels.shape[1], pixels.shape[2], settings["scale"], settings.get("max_pixels"))
    return resize(rescale_if_first(pixels), height, width, settings["resample"])


def resize_and_crop(pixels: np.ndarray) -> np.ndarray:
    settings = load_settings()
    pixels = rescale_if_first(pixels)
    if settings.get("do_resize", True):
        height, width = resized_shape(pixels.shape[1], pixels.shape[2], settings["size"])
        pixels = resize(pixels, height, width, settings["resample"])
    if settings.get("do_center_crop"):
        pixels = center_crop(pixels, settings["crop_size"], settings["round_crop"])
    if settings["graph_size"]:
        height, width = settings["graph_size"]
        pixels = resize(pixels, height, width, settings["resample"])
    return pixels


def encode(pixels: np.ndarray) -> Arrays:
    """Every input that a graph may take, without the batch axis."""
    settings = load_settings()
    has_bytes = pixels.dtype == np.uint8
    if "color_channels" in settings:
        levels = (pixels if has_bytes else (pixels * 255).round()).reshape(len(pixels), -1).astype(np.int64)
        return {"input_ids": 256 ** np.arange(len(levels), dtype=np.int64)[::-1] @ levels}
    if "palette" in settings:
        colors = pixels.reshape(len(pixels), -1).T * (1.0 if has_bytes else 255.0)  # (pixels, channels)
        distances = np.square(colors[:, None] - settings["palette"]).sum(-1)  # (pixels, colours)
        return {"input_ids": distances.argmin(-1)}
    values = pixels * settings["rescale_factor"] if has_bytes and settings["do_rescale"] else pixels
    if settings["do_normalize"]:
        mean, std = np.array([settings["image_mean"], settings["image_std"]])[..., None, None]
        values = (values - mean) / std
    return {"pixel_values": values.astype(np.float32), "pixel_mask": np.ones(pixels.shape[1:], bool)}


def run_graph(pixels: np.ndarray) -> Arrays:
    """The graph's outputs by name, for one image of the size that it reads."""
    settings = load_settings()
    inputs = encode(pixels)
    outputs = load_graph()({name: np.ascontiguousarray(inputs[name][None]) for name in settings["inputs"]})
    return {name: batch[0] for name, batch in zip(settings["outputs"], outputs, strict=True)}


def tile_starts(length: int, tile: int, overlap: float) -> list[int]:
    stride = max(1, round(tile * (1 - overlap)))
    last = max(0, length - tile)
    return [*range(0, last, stride), last]


def tile_positions(height: int, width: int) -> list[tuple[int, int]]:
    """The top and left of the tiles that cover an image, row by row."""
    settings = load_settings()
    tile_height, tile_width = settings["graph_size"]
    tops = tile_starts(height, tile_height, settings["tile_overlap"])
    lefts = tile_starts(width, tile_width, settings["tile_overlap"])
    return [(top, left) for top in tops for left in lefts]


def run_on_tile(pixels: np.ndarray, top: int, left: int) -> Arrays:
    """Past the image's edge, a tile repeats that edge."""
    height, width = load_settings()["graph_size"]
    part = pixels[:, top : top + height, left : left + width]
    return run_graph(np.pad(part, [(0, 0), (0, height - part.shape[1]), (0, width - part.shape[2])], "edge"))


def run_in_tiles(pixels: np.ndarray, output_name: str, scale: int = 1) -> np.ndarray:
    """A dense output for any image, blended from overlapping tiles. A tile's weight falls towards its edge."""
    settings = load_settings()
    tile_height, tile_width = settings["graph_size"]
    _channels, height, width = pixels.shape
    tapers = [np.sin(np.linspace(0, np.pi, side * scale + 2)[1:-1]) ** 2 for side in (tile_height, tile_width)]
    tile_weights = np.outer(*tapers)
    weights = np.zeros((max(height, tile_height) * scale, max(width, tile_width) * scale), np.float32)
    sums = None
    for top, left in tile_positions(height, width):
        output = run_on_tile(pixels, top, left)[output_name]
        if sums is None:
            sums = np.zeros((len(output), *weights.shape), np.float32)
        rows = slice(top * scale, (top + tile_height) * scale)
        columns = slice(left * scale, (left + tile_width) * scale)
        sums[:, rows, columns] += output * tile_weights
        weights[rows, columns] += tile_weights
    assert sums is not None
    sums /= weights
    return sums[:, : height * scale, : width * scale]


# Postprocessors, one for each kind of output. Each takes a whole image, and ignores the options of the others.


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def to_pil(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) < 3 else pixels[:3].transpose(1, 2, 0))


def predict_raw_outputs(pixels: np.ndarray, **_: Any) -> Record:
    return {name: values.tolist() for name, values in run_graph(resize_and_crop(pixels)).items()}


def predict_class_scores(pixels: np.ndarray, top_k: int = 5, **_: Any) -> Record:
    settings = load_settings()
    names = settings["labels"]
    outputs = run_graph(resize_and_crop(pixels))
    scores = sigmoid(outputs["logits"]) if settings["is_multi_label"] else softmax(outputs["logits"])
    ranked = np.argsort(-scores, kind="stable")[:top_k]
    best = [{"label": names[index], "score": float(scores[index])} for index in ranked]
    unfamiliar = bool(outputs["unfamiliar"]) if "unfamiliar" in outputs else None
    record = {**best[0], "top_k": best, "unfamiliar": unfamiliar}
    if settings["is_multi_label"]:
        is_present = scores > np.array(settings.get("label_thresholds", 0.5))
        record["labels"] = {names[index]: float(scores[index]) for index in np.flatnonzero(is_present)}
    return record


def predict_values(pixels: np.ndarray, **_: Any) -> Record:
    """A number and its interval or, for several targets, each of the two by name."""
    names = load_settings()["labels"]
    outputs = run_graph(resize_and_crop(pixels))

    def by_target(array: np.ndarray) -> Any:
        return array[0].tolist() if len(names) == 1 else dict(zip(names, array.tolist(), strict=True))

    return {
        "value": by_target(outputs["logits"]),
        "interval": by_target(outputs["interval"]) if "interval" in outputs else None,
        "unfamiliar": bool(outputs["unfamiliar"]) if "unfamiliar" in outputs else None,
    }


def resize_and_argmax(logits: np.ndarray, height: int, width: int) -> np.ndarray:
    """(classes, rows, columns) to class ids, (height, width). One class at a time needs little memory."""
    best_logits = np.full((height, width), -np.inf, np.float32)
    best_ids = np.zeros((height, width), np.uint16)
    for class_id, class_logits in enumerate(logits):
        small = Image.fromarray(class_logits)
        # Unlike `resize`, `transform` does not antialias, and so equals PyTorch's interpolation.
        large = small.transform((width, height), Image.Transform.EXTENT, (0, 0, *small.size), Image.Resampling.BILINEAR)
        values = np.asarray(large)
        best_ids[values > best_logits] = class_id
        best_logits = np.maximum(best_logits, values)
    return best_ids


def predict_mask(pixels: np.ndarray, **_: Any) -> Record:
    settings = load_settings()
    if settings["do_center_crop"]:
        raise ValueError("the model crops the centre, so its mask would not cover the image")
    names = settings["labels"]
    colors = np.array(settings["colors"], np.uint8)
    _channels, height, width = pixels.shape
    if "tile_overlap" in settings:
        logits = run_in_tiles(resize_for_tiles(pixels), "logits")
    else:
        logits = run_graph(resize_and_crop(pixels))["logits"]
    ids = resize_and_argmax(logits, height, width)
    if len(names) <= 256:
        mask = Image.fromarray(ids.astype(np.uint8))
        mask.putpalette(colors.tobytes())
    else:
        mask = Image.fromarray(ids)
    areas = np.bincount(ids.ravel()).tolist()
    fractions = {names[class_id]: area / ids.size for class_id, area in enumerate(areas) if area}
    photo = to_pil(pixels).convert("RGB")
    overlay = Image.blend(photo, Image.fromarray(colors[ids]), 0.55)
    if settings["background"] is not None:
        overlay.paste(photo, mask=Image.fromarray(ids == settings["background"]))
    return {"shares": fractions, "mask": mask, "overlay": overlay}


def read_candidates(outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The class probabilities, without the "no object" class, and the corners as fractions of what the graph read."""
    centres, sizes = np.hsplit(outputs["pred_boxes"].astype(float), 2)
    return softmax(outputs["logits"])[:, :-1], np.hstack([centres - sizes / 2, centres + sizes / 2])


def run_whole_unless_tiled(pixels: np.ndarray) -> Arrays | None:
    """A ViT detector's outputs for the whole image, or None if it should be read in tiles."""
    settings = load_settings()
    if settings["detection_tiles"] == "always":
        return None
    height, width = settings["graph_size"]
    whole = run_graph(resize(pixels, height, width, Image.Resampling.BILINEAR))
    if settings["detection_tiles"] == "never":
        return whole
    positions = tile_positions(*pixels.shape[1:])
    tried = [positions[number] for number in choose_tried_tiles(len(positions))]
    novelties = (float(run_on_tile(pixels, top, left)["novelty"]) for top, left in tried)
    return None if prefers_tiles(pixels[0].size / (height * width), float(whole["novelty"]), novelties) else whole


def find_candidates(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Class probabilities, boxes and, if they came from tiles, those tiles. Corners are fractions of the image."""
    settings = load_settings()
    if "detection_tiles" not in settings:
        return *read_candidates(run_graph(resize_and_crop(pixels))), None
    pixels = resize_for_tiles(pixels)
    whole = run_whole_unless_tiled(pixels)
    if whole is not None:
        return *read_candidates(whole), np.array([[0.0, 0, 1, 1]])

    _channels, height, width = pixels.shape
    tile_height, tile_width = settings["graph_size"]
    probabilities, boxes, tiles = [], [], []
    for top, left in tile_positions(height, width):
        tile_probabilities, tile_boxes = read_candidates(run_on_tile(pixels, top, left))
        probabilities.append(tile_probabilities)
        boxes.append(tile_boxes * np.tile([tile_width, tile_height], 2) + [left, top, left, top])
        tiles.append([left, top, left + tile_width, top + tile_height])
    image_size = np.array([width, height, width, height])
    return np.concatenate(probabilities), np.concatenate(boxes) / image_size, np.array(tiles) / image_size


def predict_boxes(pixels: np.ndarray, threshold: float | None = None, **_: Any) -> Record:
    settings = load_settings()
    if threshold is None:
        threshold = settings["threshold"]
    _channels, height, width = pixels.shape
    probabilities, boxes, tiles = find_candidates(pixels)
    found = find_objects(probabilities, boxes, settings["nms_iou"], tiles)
    pixel_boxes = (found.boxes.clip(0, 1) * [width, height, width, height]).round(1)
    objects = [
        {"label": settings["labels"][label], "score": float(score), "box": box.tolist()}
        for label, score, box in zip(found.labels, found.scores, pixel_boxes, strict=True)
        if score > threshold
    ]
    return {"objects": sorted(objects, key=lambda each: -each["score"])}


def predict_anomaly(pixels: np.ndarray, threshold: float = 1.0, **_: Any) -> Record:
    """A pixel of the heat map is 100 times its score, up to 255."""
    _channels, height, width = pixels.shape
    outputs = run_graph(resize_and_crop(pixels))
    small = Image.fromarray(outputs["patch_scores"])
    large = small.transform((width, height), Image.Transform.EXTENT, (0, 0, *small.size), Image.Resampling.BILINEAR)
    heatmap = Image.fromarray((100 * np.asarray(large)).round().clip(0, 255).astype(np.uint8))
    score = float(outputs["scores"])
    return {"score": score, "is_anomalous": score > threshold, "heatmap": heatmap}


def predict_restored_image(pixels: np.ndarray, **_: Any) -> Record:
    settings = load_settings()
    image = to_pil(run_in_tiles(pixels, "reconstruction", settings["scale"]))
    return {"restoration": settings["restoration"], "width": image.width, "height": image.height, "output": image}


def embed(pixels: np.ndarray) -> np.ndarray:
    outputs = run_graph(resize_and_crop(pixels))
    return outputs["embeddings"] if "embeddings" in outputs else outputs["pooler_output"]


def predict_embedding(pixels: np.ndarray, gallery: Record | None = None, top_k: int = 10, **_: Any) -> Record:
    """With `gallery`, which maps file names to embeddings, give the most similar of those instead."""
    vector = embed(pixels)
    if not gallery:
        return {"embedding": vector.tolist()}
    unit_vector = vector / np.linalg.norm(vector)
    cosines = {name: float(unit_vector @ other / np.linalg.norm(other)) for name, other in gallery.items()}
    nearest = sorted(cosines, key=lambda name: -cosines[name])[:top_k]
    return {"matches": [{"path": name, "similarity": cosines[name]} for name in nearest]}


# By the `output_kind` that a task's `export_facts` names. A task that names none of them gets the raw outputs.
POSTPROCESSORS: dict[str, Callable[..., Record]] = {
    "class_scores": predict_class_scores,
    "values": predict_values,
    "mask": predict_mask,
    "boxes": predict_boxes,
    "anomaly_scores": predict_anomaly,
    "restored_image": predict_restored_image,
    "embedding": predict_embedding,
}


def predict(file: Any, **options: Any) -> Record:
    """The result for a path or an open file. A mask or a restored image in it is a Pillow image."""
    postprocessor = POSTPROCESSORS.get(load_settings().get("output_kind", ""), predict_raw_outputs)
    return postprocessor(read_image(file), **options)


# The command.


def read_manifest(folder: Path) -> set[Path]:
    """The results that earlier commands wrote to `folder`."""
    results = set()
    if (folder / MANIFEST).is_file():
        for line in (folder / MANIFEST).read_bytes().splitlines():
            with suppress(ValueError):  # an empty line, or one that was cut short
                results.add(folder / str(json.loads(line)))
    return results


def file_identity(file: Path) -> tuple[int, int]:
    """The same for every name and link of a file."""
    status = file.stat()
    return status.st_dev, status.st_ino


class ResultFolder:
    """Saves images. It replaces earlier results, but never an input or any other file."""

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        self.path = path
        self.results = read_manifest(path)
        self.inputs = {file_identity(file) for file in inputs if file.exists()}

    def save(self, images: dict[Path, Image.Image]) -> None:
        """Save all of one input's images, or none if one of them may not be written."""
        for target in images:
            if target.exists() and file_identity(target) in self.inputs:
                raise FileExistsError(f"its result would replace the input {target}; choose another --output_dir")
            if target.is_symlink() or (target.exists() and target not in self.results):
                raise FileExistsError(
                    f"its result would replace {target}, which is no earlier result; "
                    "move it, or choose another --output_dir"
                )
        for target, image in images.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            self._record(target)
            partial = target.with_name(f".hf-vit-igpt-{os.getpid()}{target.suffix}")
            try:
                image.save(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    def _record(self, target: Path) -> None:
        if target not in self.results:
            with (self.path / MANIFEST).open("a") as manifest:
                # The line before may have been cut short.
                manifest.write("\n" + json.dumps(target.relative_to(self.path).as_posix()) + "\n")
            self.results.add(target)


def find_images(path: Path) -> list[Path]:
    """A file as given, or the images below a folder. Earlier results count only if there is no other image."""
    if not path.is_dir():
        return [path]
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    suffixes |= {".heic", ".heif"}
    images = []
    results = set()
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.name == MANIFEST:
            results |= read_manifest(file.parent)
        elif file.suffix.lower() in suffixes and not is_hidden:
            images.append(file)
    return [file for file in images if file not in results] or images


def output_stems(files: Sequence[Path]) -> list[Path]:
    """Mirror the inputs' folders, so that images of one name do not overwrite each other's results."""
    absolute = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100, as resolving would follow links
    root = os.path.commonpath([file.parent for file in absolute])
    names = [file.relative_to(root) for file in absolute]
    stems = [name.with_suffix("") for name in names]
    return stems if len(set(stems)) == len(stems) else names


def predict_and_save(file: Path, stem: Path, folder: ResultFolder, options: Record) -> Record:
    """The result, with each of its images replaced by the path that it was saved to."""
    record = predict(file, **options)
    suffixes = load_settings()["suffixes"]
    targets = {key: folder.path / f"{stem}{suffix}" for key, suffix in suffixes.items() if key in record}
    folder.save({target: record[key] for key, target in targets.items()})
    return record | {key: str(target) for key, target in targets.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--top_k", type=int, help="how many classes (5) or matches (10) to give")
    parser.add_argument("--threshold", type=float, help="the lowest score of an object (as saved) or an anomaly (1)")
    parser.add_argument("--gallery", type=Path, help="rank this folder's images by their embeddings")
    parser.add_argument("--output_dir", type=Path, default=Path("predictions"), help="for results that are images")
    options = vars(parser.parse_args())
    files = list(dict.fromkeys(file for path in options.pop("paths") for file in find_images(path)))
    if not files:
        parser.error("no images were found")
    if options.get("top_k", 1) < 1:
        parser.error("top_k must be at least 1")
    folder = ResultFolder(options.pop("output_dir"), files)

    if "gallery" in options:
        if load_settings().get("output_kind") != "embedding":
            parser.error("--gallery needs a model that gives embeddings")
        gallery = {}
        for file in find_images(options["gallery"]):
            try:
                gallery[str(file)] = embed(read_image(file))
            except Exception as error:
                parser.error(f"{file}: {error}")
        options["gallery"] = gallery

    status = 0
    for file, stem in zip(files, output_stems(files), strict=True):
        try:
            record = predict_and_save(file, stem, folder, options)
        except Exception as error:  # decoders raise all kinds, and one bad file must not end the run
            record = {"error": f"{file}: {error}"}
            status = 1
        print(json.dumps({"path": str(file), **record}), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
