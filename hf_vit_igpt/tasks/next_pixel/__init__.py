"""The `next-pixel` task: iGPT's autoregressive objective."""

from ...hub.model_card import auto_class_usage
from ...models.base_config import VisionConfig
from ...models.igpt_heads import IGPTForCausalImageModeling
from ..base.options import COMPLETE, CROPS_AND_COLORS, FINE_TUNING, FLIPS, TEMPERATURE, Option
from ..base.task import LOWER, Task
from .data import NextPixelData
from .inference import NextPixelInference
from .training import NextPixelTraining

PIXEL_METRICS = {"nats_per_pixel": LOWER, "bits_per_pixel": LOWER}
PIXEL_TRAINING_ARGUMENTS = (
    *FLIPS,
    *CROPS_AND_COLORS,
    *FINE_TUNING,
    "random_shift",
    "randaugment_magnitude",
    "label_smoothing_factor",
    "lora_rank",
)
PIXEL_SAMPLE_OPTIONS = (
    TEMPERATURE,
    Option(name="top_k", type=int, help="sample from this many likeliest colours (all)", minimum=1),
    Option(
        name="top_p",
        type=float,
        help="sample from the likeliest colours that add up to this probability (1)",
        minimum=0,
        maximum=1,
        excludes_minimum=True,
    ),
    COMPLETE,
    Option(
        name="keep",
        type=float,
        help="the fraction of each image's rows to keep, from the top",
        default=0.5,
        minimum=0,
        maximum=1,
        needs="complete",
        overruled_by="mask",
        label="Fraction of the rows to keep",
    ),
    Option(name="mask", type=str, help="an image that is white where to inpaint", takes_images=True, needs="complete"),
)


def _remark(config: VisionConfig) -> str:
    if config.full_color:
        channels = {1: "grey", 3: "red, green and blue", 4: "red, green, blue and opacity"}[config.color_channels]
        return (
            f"bits_per_dim is the cost of one 8-bit value of {channels}, at the size at which the model sees an image."
        )
    return "Likelihoods are over this model's palette indices: they do not compare across palettes or image sizes."


NEXT_PIXEL = Task(
    name="next-pixel",
    model_classes=(IGPTForCausalImageModeling,),
    default_model="igpt-wave-nano",
    other_default_model=lambda options: "igpt-color-nano" if options.get("full_color") else None,
    metrics={**PIXEL_METRICS, "bits_per_dim": LOWER},
    other_main_metric=lambda config: "bits_per_dim" if config.full_color else None,
    data=NextPixelData,
    training=NextPixelTraining,
    inference=NextPixelInference,
    usage=auto_class_usage(
        "unconditional-image-generation",
        "AutoModelForCausalLM",
        'processor.decode(model.sample())[0].save("sample.png")',
    ),
    training_arguments=(*PIXEL_TRAINING_ARGUMENTS, "num_preview_images"),
    sample_options=(
        *PIXEL_SAMPLE_OPTIONS,
        Option(
            name="label",
            type=str,
            help="the class to generate, for a class-conditional model",
            needs_choices_for="label",
            label="Class",
        ),
        Option(
            name="guidance_scale",
            type=float,
            help="over 1 makes the class show more",
            default=1.0,
            minimum=0,
            needs_choices_for="label",
            label="Guidance for the class",
        ),
        Option(
            name="image_size",
            type=int,
            help="a side, or height and width, for a model with attention_window (the model's own)",
            minimum=1,
            maximum=1024,
            is_list=True,
        ),
        Option(name="animation", type=str, help="a GIF file that shows the images as they appear", is_for_files=True),
    ),
    page_tabs=("generate", "complete", "predict"),
    num_card_samples=16,
    remark=_remark,
)
