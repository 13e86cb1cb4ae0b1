"""`optimize`: a faster copy of a model, for inference."""

from typing import Any

from ..hub.loading import load_processor, saved_class
from ..models.base_processor import VisionImageProcessor
from ..speed.calibration import as_pixel_values
from ..speed.optimizing import Model, inference_copy, optimize_in_place


def optimize(
    model: Model, mode: str = "exact", *, calibration_data: Any = None, processor: VisionImageProcessor | None = None
) -> Model:
    """A copy of `model` for inference on the device where it is now. It is called the same way.

    The copy is compared with the plain model. If they differ, it runs as the plain one does, with a warning.

    Args:
        mode: `exact` keeps float32 results within 1e-4. `fast` trades a little accuracy for speed, by what suits the
            hardware and the model. Or name techniques: `int8`, `bf16` or `merge`, or two joined by a comma.
        calibration_data: Images like those to come, for static int8 in OpenVINO: anything that `load_images` takes,
            a list of images, or a batch of `pixel_values`. Up to 32 are read, from the training split.
        processor: Prepares those images. The default is the one that was saved with the model.
    """
    optimized = inference_copy(model)
    needs_processor = calibration_data is not None and as_pixel_values(calibration_data) is None
    if needs_processor and processor is None and optimized.name_or_path:
        family, _ = saved_class(optimized.name_or_path)
        processor = load_processor(family, optimized.name_or_path)
    optimize_in_place(optimized, mode, calibration_data, processor)
    return optimized
