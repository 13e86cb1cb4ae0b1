"""A model card, written offline from what a run measured. It is made to be published, so it shows nothing local."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers.utils import cached_file

from .. import __version__
from ..console import format_number
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.remote_code import names_hub_repo
from ..outputs.ownership import CARD_NAME, CARD_SIGNATURE

# The plots that a card may show, with their titles. Those of mistakes and label issues hold images from the data.
PLOTS = {
    "curves.png": "Learning curves",
    "samples.png": "Samples",
    "report/confusion_matrix.png": "Confusion matrix",
    "report/predicted_vs_true.png": "Predicted against true values",
}
# A generated card without this line is written anew when it is pushed. Raise the number if cards must show less.
CARD_VERSION = "<!-- Card version 2 -->"
# The line of the example that says where the model is. A push replaces it.
LOCAL_SOURCE = 'name, revision = ".", None  # this folder'

_MAX_CLASSES_SHOWN = 100
_GENERATION_TAG = "unconditional-image-generation"


@dataclass(frozen=True)
class Usage:
    """How a task's models are used from transformers."""

    pipeline_tag: str  # the Hub's name for the task
    example: str  # Python code, in which SOURCE stands for the line that sets `name` and `revision`
    multiband_example: str | None = None  # replaces an example that works only for grey and RGB images
    note: str | None = None  # what anyone who shares or downloads such a model should know


def pipeline_usage(tag: str, lines: str) -> Usage:
    """`lines` may use `pipe` and `image`."""
    load = f'pipe = pipeline("{tag}", name, revision=revision, trust_remote_code=True)'
    start = f"from transformers import pipeline\n\nSOURCE\n{load}"
    # Given a path, a pipeline would ignore colour profiles and transparency, and clip 16-bit values.
    read = 'image = pipe.image_processor.load_image("photo.jpg")  # reads the file as training did'
    multiband = (
        "# A pipeline takes only grey and RGB images, so its processor and its model are called directly.\n"
        'print(pipe.model(**pipe.image_processor("image.tif", return_tensors="pt").to(pipe.device)))'
    )
    return Usage(pipeline_tag=tag, example=f"{start}\n{read}\n{lines}", multiband_example=f"{start}\n{multiband}")


def auto_class_usage(tag: str, auto_class: str, lines: str) -> Usage:
    """`lines` may use `model` and `processor`."""
    call = "from_pretrained(name, revision=revision, trust_remote_code=True)"
    imports = f"from transformers import AutoImageProcessor, {auto_class}"
    load = f"processor = AutoImageProcessor.{call}\nmodel = {auto_class}.{call}"
    return Usage(pipeline_tag=tag, example=f"{imports}\n\nSOURCE\n{load}\n{lines}")


BACKBONE_USAGE = auto_class_usage(
    "image-feature-extraction", "AutoModel", 'print(model(**processor("photo.jpg", return_tensors="pt")).pooler_output)'
)


@dataclass
class CardFacts:
    """What a card says that the model itself does not record."""

    name: str
    task: str | None = None
    usage: Usage = BACKBONE_USAGE
    remark: str | None = None  # on how to read the scores
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)  # by split
    base_model: str | None = None  # as the user gave it; only a Hub id is shown
    dataset: str | None = None  # as the user gave it; only a Hub id or "digits" is shown
    dataset_name: str | None = None  # a name that the user chose for the card, in place of `dataset`
    license: str | None = None
    command: str | None = None
    tags: Sequence[str] = ()
    plots: Sequence[str] = ()  # the files that exist

    @property
    def base_model_id(self) -> str | None:
        if self.base_model is None or not names_hub_repo(self.base_model):
            return None
        return self.base_model.partition("@")[0]

    @property
    def public_dataset(self) -> str | None:
        """Not even the last name of a local folder is public: it is often that of a patient, a client or a site."""
        if self.dataset_name:
            return self.dataset_name
        if names_hub_repo(self.dataset) or self.dataset == "digits":
            return self.dataset
        return None


def card_text(model: VisionPreTrainedModel, processor: VisionImageProcessor | None, facts: CardFacts) -> str:
    parts = [
        f"{CARD_SIGNATURE}\n{CARD_VERSION}",
        f"# {escape_markdown(facts.name)}",
        " ".join(filter(None, [_summary(model, processor, facts), facts.usage.note])),
        "## Use",
        _code_block("python", _example(processor, facts.usage).replace("SOURCE", LOCAL_SOURCE)),
        "The model's code is saved with it. After `import hf_vit_igpt`, `trust_remote_code` is not needed.",
    ]
    if facts.scores:
        parts += ["## Scores", _score_table(facts.scores)]
        if facts.remark:
            parts.append(facts.remark)
    parts += [f"![{PLOTS[name]}]({name})" for name in _public_plots(facts)]
    parts += ["## Training", f"Saved with hf-vit-igpt {__version__}."]
    if facts.command:
        parts.append(_code_block("sh", facts.command))
    body = "\n\n".join(parts)
    return f"---\n{_metadata(facts).to_yaml()}\n---\n\n{body}\n"


def escape_markdown(text: object) -> str:
    """Put a user's text on one line, with nothing that Markdown or HTML would act on."""
    line = " ".join(str(text).split())
    return re.sub(r"([!-+.:-@\[-`{-~])", r"\\\1", line)  # ASCII punctuation, but for the comma, hyphen and slash


def _code_block(language: str, code: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def _example(processor: VisionImageProcessor | None, usage: Usage) -> str:
    if processor is not None and processor.num_channels not in (1, 3) and usage.multiband_example:
        return usage.multiband_example
    return usage.example


def _public_plots(facts: CardFacts) -> list[str]:
    names = [name for name in PLOTS if name in facts.plots]
    # The samples of any other task are reconstructions, shown beside the images from the data.
    if facts.usage.pipeline_tag != _GENERATION_TAG and "samples.png" in names:
        names.remove("samples.png")
    return names


def _rounded_metrics(scores: dict[str, Any]) -> dict[str, float]:
    return {name: _round(value) for name, value in scores.items() if isinstance(value, float)}


def _round(value: float) -> float:
    """Four decimals, or three digits of a regression's error in very small units."""
    return round(value, 4) if abs(value) >= 0.01 else float(f"{value:.3g}")


def _metadata(facts: CardFacts) -> ModelCardData:
    dataset = facts.public_dataset
    dataset_id = dataset if names_hub_repo(dataset) else None
    results = []
    for split, scores in facts.scores.items():
        for metric, value in _rounded_metrics(scores).items():
            if "/" in metric:  # the score of one class, which only the table shows
                continue
            results.append(
                EvalResult(
                    task_type=facts.usage.pipeline_tag,
                    dataset_type=dataset_id or "imagefolder",
                    dataset_name=dataset or "unnamed",
                    dataset_split=split,
                    metric_type=metric,
                    metric_value=value,
                )
            )
    tags = ["hf-vit-igpt", facts.task, *facts.tags]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=facts.usage.pipeline_tag,
        license=facts.license,
        base_model=facts.base_model_id,
        datasets=[dataset_id] if dataset_id else None,
        tags=[tag for tag in tags if tag],
        model_name=facts.name if results else None,
        eval_results=results or None,
    )


def _summary(model: VisionPreTrainedModel, processor: VisionImageProcessor | None, facts: CardFacts) -> str:
    purpose = f"for the {facts.task} task" if facts.task else "with no head"
    opening = f"`{type(model).__name__}` with {model.num_parameters():,} parameters, {purpose}"
    if processor is not None:
        opening += f", on {processor.describe_size()}"
    sentences = [f"{opening}."]

    if facts.base_model_id:
        sentences.append(f"It starts from {escape_markdown(facts.base_model)}.")
    elif facts.base_model:
        sentences.append("It starts from a local model.")

    if facts.public_dataset:
        sentences.append(f"The training data is {escape_markdown(facts.public_dataset)}.")
    elif facts.dataset:
        sentences.append("The training data is local.")

    class_names = model.config.class_names
    if class_names and class_names[0] != "LABEL_0":
        opening = "It predicts, in the data's own units" if model.config.is_regression else "Its classes are"
        sentences.append(f"{opening}: {_list_classes(class_names)}.")
    return " ".join(sentences)


def _list_classes(names: list[str]) -> str:
    shown = ", ".join(map(escape_markdown, names[:_MAX_CLASSES_SHOWN]))
    if len(names) <= _MAX_CLASSES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _MAX_CLASSES_SHOWN} more"


def _score_table(scores_by_split: dict[str, dict[str, Any]]) -> str:
    """A column for each split, and a row for each metric that any of them has."""
    columns = [_score_column(scores) for scores in scores_by_split.values()]
    rows = [["", *map(escape_markdown, scores_by_split)], ["---"] * (1 + len(columns))]
    for metric in dict.fromkeys(metric for column in columns for metric in column):
        cells = [str(column.get(metric, "")) for column in columns]
        rows.append([escape_markdown(metric), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _score_column(scores: dict[str, Any]) -> dict[str, Any]:
    column = {}
    if "num_images" in scores:
        column["images"] = scores["num_images"]
    column |= _rounded_metrics(scores)
    for metric in _rounded_metrics(scores):
        if scores.get(f"{metric}_interval"):
            column[f"{metric}, 95% interval"] = " to ".join(map(format_number, scores[f"{metric}_interval"]))
    return column


def read_card_scores(text: str) -> dict[str, dict[str, Any]]:
    """The scores in a card's metadata, by split."""
    scores: dict[str, dict[str, Any]] = {}
    for result in ModelCard(text, ignore_metadata_errors=True).data.get("eval_results") or ():
        scores.setdefault(result.dataset_split, {})[result.metric_type] = result.metric_value
    return scores


def measured_score(model: str, metric: str) -> str | None:
    """A score from the card of a folder or a Hub id, such as "test accuracy 0.97", or None if there is none.

    The test split is preferred to any other, and `metric` to any other metric. Leaks are left out.
    """
    source = os.path.expanduser(model)
    revision = None
    if not os.path.isdir(source) and "@" in source:
        source, _, revision = source.partition("@")
    try:
        card = Path(cached_file(source, CARD_NAME, revision=revision))
        scores = read_card_scores(card.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError):
        return None
    if not scores:
        return None
    split = "test" if "test" in scores else next(iter(scores))
    if f"{split}_without_leaks" in scores:
        split = f"{split}_without_leaks"
    if metric not in scores[split]:
        metric = next(iter(scores[split]))
    return f"{split.replace('_', ' ')} {metric.replace('_', ' ')} {scores[split][metric]}"
