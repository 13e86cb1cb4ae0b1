"""Whether one image is a copy of another, judged by their pixels.

Resizing, recompressing, brightening and a slight crop are undone or allowed for. What then remains must be small in
every part of the image, so that two photos from a fixed camera are told apart by a single crack.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from ..models.image_files import LUMA

COMPARED_SIDE = 256
_PREVIEW_SIDE = 80  # most pairs already differ at this size, which takes a tenth of the time

# Differences are in grey levels from 0 to 255. docs/splits.md has the false and missed copies that these limits give.
_MAX_LOCAL_DIFFERENCE = 9
_EDGE_TOLERANCE = 0.2  # of the local contrast, since resampling and JPEG change edges most
_CLIPPING_TOLERANCE = 0.4  # of the gain in brightness
_MIN_HIGHLIGHT_LEVEL = 100
_MAX_SMALL_SIDE = 64
_MAX_RELATIVE_DIFFERENCE = 0.25  # of the whole image's contrast, which matters where that is faint
_MAX_COLOR_DIFFERENCE = 20
_COLOR_WINDOW = 7  # in pixels, since JPEG stores colour coarsely

# A tone curve is a weighted sum of these powers of the grey level: an offset and a gain, and roughly a gamma.
_LINEAR_CURVES = np.linspace(0, 1, 256)[:, None] ** [0, 1]
_GAMMA_CURVES = np.linspace(0, 1, 256)[:, None] ** [0, 1, 0.5]
_TONE_SLOPES = (0.4, 4.0)  # a flatter curve could erase a mark that only one image has
_UNCLIPPED_LEVELS = (5, 235)
_TONE_SAMPLES = 4096

_ALIGNED_SIDE = 48
_ALIGNMENT_STEPS = 3
_MIN_EXPLAINED_VARIANCE = 0.7  # of the difference, by the first step
_MAX_CROP = 0.06  # of the width or height, at each edge


def is_copy(first: Image.Image, second: Image.Image) -> bool:
    """Whether two 8-bit images, grey or RGB, show the same pixels."""
    if first.mode != second.mode:
        first = first.convert("L")
        second = second.convert("L")
    size = (min(first.width, second.width), min(first.height, second.height))
    if max(size) <= _PREVIEW_SIDE:
        pairs = [(first.resize(size), second.resize(size))]
    else:
        preview = (min(size[0], _PREVIEW_SIDE), min(size[1], _PREVIEW_SIDE))
        pairs = [(first.resize(each), second.resize(each)) for each in (preview, size)]
    if all(_pixels_agree(*pair, margins=np.zeros(4)) for pair in pairs):
        return True
    margins = _estimate_margins(*pairs[0])
    return margins is not None and all(_pixels_agree(*pair, margins=margins) for pair in pairs)


def _crop_margins(first: Image.Image, second: Image.Image, margins: np.ndarray) -> list[np.ndarray]:
    """Both images, cropped and stretched back to their size, as (height, width, channels).

    `margins` are fractions to crop at the left, top, right and bottom: from `first` if positive, or else from `second`.
    """
    arrays = []
    for image, cropped in ((first, margins), (second, -margins)):
        left, top, right, bottom = cropped.clip(min=0)
        box = (left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height)
        resized = image.resize(image.size, Image.Resampling.BICUBIC, box)
        arrays.append(np.atleast_3d(np.asarray(resized, np.float32)))
    return arrays


def _blur(pixels: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(pixels, sigma=1, radius=2, axes=(0, 1))


def _to_grey(pixels: np.ndarray) -> np.ndarray:
    return pixels @ np.array(LUMA, np.float32) if pixels.shape[-1] == 3 else pixels[..., 0]


def _estimate_margins(first: Image.Image, second: Image.Image) -> np.ndarray | None:
    """The margins that align the images, by the Lucas-Kanade method. None if a slight crop does not explain them."""
    width = min(first.width, _ALIGNED_SIDE)
    height = min(first.height, _ALIGNED_SIDE)
    first = first.convert("L").resize((width, height))
    second = second.convert("L").resize((width, height))
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    margins = np.zeros(4)
    for step in range(_ALIGNMENT_STEPS):
        source, target = (_blur(pixels[..., 0]) for pixels in _crop_margins(first, second, margins))
        source = (source - source.mean()) / (source.std() + 1e-6)
        target = (target - target.mean()) / (target.std() + 1e-6)
        slope_y, slope_x = np.gradient((source + target) / 2, 1 / height, 1 / width)
        # How each pixel changes as each margin grows: (pixels, 4).
        effects = np.stack([slope_x * (1 - x), slope_y * (1 - y), -slope_x * x, -slope_y * y], axis=-1).reshape(-1, 4)
        difference = (target - source).ravel()
        change = np.linalg.lstsq(effects, difference)[0]
        if step == 0 and np.var(effects @ change) < _MIN_EXPLAINED_VARIANCE * np.var(difference):
            return None
        margins += change
        if np.abs(margins).max() > _MAX_CROP:
            return None
    return margins


def _pixels_agree(first: Image.Image, second: Image.Image, margins: np.ndarray) -> bool:
    # Brightening clips highlights, so the brighter image can be made from the darker one, but not the reverse.
    darker, brighter = sorted(_crop_margins(first, second, margins), key=np.mean)
    if margins.any():  # the outermost pixels blend in what was cropped from the other image
        darker = darker[1:-1, 1:-1]
        brighter = brighter[1:-1, 1:-1]
    blurred_darker = _blur(darker)
    blurred_brighter = _blur(brighter)
    # Clipping is matched exactly before blurring. Where resizing softened one image, the curve fits only after it.
    matched = _blur(_match_tones(darker, brighter, _LINEAR_CURVES))
    if _difference_is_small(blurred_darker, matched, blurred_brighter):
        return True
    matched = _match_tones(blurred_darker, blurred_brighter, _GAMMA_CURVES)
    return _difference_is_small(blurred_darker, matched, blurred_brighter)


def _match_tones(source: np.ndarray, target: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """`source`, through the smooth and rising tone curve that brings it closest to `target`.

    All channels share the curve, so an object in another colour stays different.
    """
    stride = 3 * (source.size // (3 * _TONE_SAMPLES)) + 1  # no multiple of 3, so that every channel is sampled
    source_levels = source.round().astype(np.uint8)
    inputs = source_levels.ravel()[::stride]
    outputs = target.ravel()[::stride]
    is_unclipped = (outputs >= _UNCLIPPED_LEVELS[0]) & (outputs <= _UNCLIPPED_LEVELS[1])
    if not is_unclipped.any():
        return source
    inputs = inputs[is_unclipped]
    outputs = outputs[is_unclipped]

    curve = basis @ np.linalg.lstsq(basis[inputs], outputs)[0]
    curve = np.diff(curve, prepend=curve[0]).clip(*_TONE_SLOPES).cumsum()
    curve += np.mean(outputs - curve[inputs])
    return curve.clip(0, 255).astype(np.float32)[source_levels]


def _difference_is_small(source: np.ndarray, matched: np.ndarray, target: np.ndarray) -> bool:
    """Whether `matched`, which is `source` in the tones of `target`, is close to `target` everywhere."""
    grey_matched = _to_grey(matched)
    grey_target = _to_grey(target)
    difference = np.abs(grey_matched - grey_target)
    if np.sqrt(np.mean(difference**2)) > _MAX_RELATIVE_DIFFERENCE * grey_target.std():
        return False

    # Brightening a large image clips highlights that are too fine to show at this size, and no tone curve follows that.
    clipping_tolerance = np.zeros_like(difference)
    if max(target.shape) > _MAX_SMALL_SIDE:
        gain = (grey_matched - _to_grey(source)).clip(min=0)
        clipping_tolerance = _CLIPPING_TOLERANCE * gain * (grey_matched > _MIN_HIGHLIGHT_LEVEL)
    edge_tolerance = _EDGE_TOLERANCE * ndimage.morphological_gradient(grey_target, size=5)
    if (difference > _MAX_LOCAL_DIFFERENCE + edge_tolerance + clipping_tolerance).any():
        return False

    color_difference = (matched - grey_matched[..., None]) - (target - grey_target[..., None])
    color_difference = ndimage.uniform_filter(color_difference, _COLOR_WINDOW, axes=(0, 1))
    return bool((np.abs(color_difference) <= _MAX_COLOR_DIFFERENCE + clipping_tolerance[..., None]).all())
