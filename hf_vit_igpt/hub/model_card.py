"""A model card, written offline from what a run measured."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers.utils import cached_file

from .. import __version__
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.remote_code import is_hub_id
from ..outputs.ownership import CARD_NAME, CARD_SIGNATURE

PLOTS = {
    "curves.png": "Learning curves",
    "samples.png": "Samples",
    "report/confusion_matrix.png": "Confusion matrix",
}

_LOCAL_SOURCE = 'name, revision = ".", None  # this folder'
_CLASSES_SHOWN = 100


class Usage(NamedTuple):
    pipeline_tag: str  # the Hub's name for the task
    example: str  # SOURCE stands for the line that sets `name` and `revision`


def pipeline_usage(tag: str, lines: str) -> Usage:
    load = f'pipe = pipeline("{tag}", name, revision=revision, trust_remote_code=True)'
    return Usage(tag, f"from transformers import pipeline\n\nSOURCE\n{load}\n{lines}")


def auto_class_usage(tag: str, auto_class: str, lines: str) -> Usage:
    load = "from_pretrained(name, revision=revision, trust_remote_code=True)"
    loads = f"processor = AutoImageProcessor.{load}\nmodel = {auto_class}.{load}"
    return Usage(tag, f"from transformers import AutoImageProcessor, {auto_class}\n\nSOURCE\n{loads}\n{lines}")


BACKBONE_USAGE = auto_class_usage(
    "image-feature-extraction", "AutoModel", 'print(model(**processor("photo.jpg", return_tensors="pt")).pooler_output)'
)


@dataclass
class CardFacts:
    """`base_model` and `dataset` may be local paths; the card gives no more of them than the data's last name."""

    name: str
    task: str | None = None
    usage: Usage = BACKBONE_USAGE
    remark: str | None = None
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)  # by split
    base_model: str | None = None
    dataset: str | None = None
    license: str | None = None
    command: str | None = None
    tags: Sequence[str] = ()
    plots: Sequence[str] = ()

    @property
    def base_model_id(self) -> str | None:
        name = (self.base_model or "").partition("@")[0]
        return name if is_hub_id(name) and not os.path.exists(self.base_model or "") else None


def _text(words: Any) -> str:
    """Users' words on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([!-+.:-@\[-`{-~])", r"\\\1", " ".join(str(words).split()))


def _code(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def _dataset_name(dataset: str) -> str:
    path = os.path.expanduser(dataset)
    return Path(path).resolve().name if os.path.exists(path) else dataset


def _metrics(scores: dict[str, Any]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in scores.items() if isinstance(value, float)}


def _metadata(facts: CardFacts) -> ModelCardData:
    dataset_id = facts.dataset if is_hub_id(facts.dataset) else None
    dataset = dataset_id or "imagefolder", _dataset_name(facts.dataset or "unnamed")
    results = [
        EvalResult(facts.usage.pipeline_tag, *dataset, name, value, dataset_split=split)
        for split, scores in facts.scores.items()
        for name, value in _metrics(scores).items()
        if "/" not in name  # per-class scores stay in the table
    ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=facts.usage.pipeline_tag,
        license=facts.license,
        base_model=facts.base_model_id,
        datasets=dataset_id and [dataset_id],
        tags=[*dict.fromkeys(filter(None, ["hf-vit-igpt", facts.task, *facts.tags]))],
        model_name=facts.name if results else None,
        eval_results=results or None,
    )


def _summary(model: VisionPreTrainedModel, processor: VisionImageProcessor | None, facts: CardFacts) -> str:
    height, width = height_and_width(model.config.image_size)
    size = "of any shape" if processor and not processor.output_size else f"{height} pixels high and {width} wide"
    purpose = f"for the {facts.task} task" if facts.task else "with no head"
    sentences = [
        f"`{type(model).__name__}` with {model.num_parameters():,} parameters, {purpose}"
        + (f", on images {size}." if processor else ".")
    ]
    if facts.base_model:
        sentences.append(f"It starts from {_text(facts.base_model) if facts.base_model_id else 'a local model'}.")
    if facts.dataset:
        sentences.append(f"The training data is {_text(_dataset_name(facts.dataset))}.")
    if (names := model.config.class_names)[0] != "LABEL_0":
        more = f" and {len(names) - _CLASSES_SHOWN} more" * (len(names) > _CLASSES_SHOWN)
        sentences.append(f"Its classes are: {', '.join(map(_text, names[:_CLASSES_SHOWN]))}{more}.")
    return " ".join(sentences)


def _score_table(scores: dict[str, dict[str, Any]]) -> str:
    columns = [{"images": split.get("num_images", ""), **_metrics(split)} for split in scores.values()]
    for column, split in zip(columns, scores.values(), strict=True):
        if bounds := split.get("accuracy_interval"):
            column["accuracy, 95% interval"] = "{:.3f} to {:.3f}".format(*bounds)
    names = dict.fromkeys(name for column in columns for name, value in column.items() if value != "")
    rows = [["", *map(_text, scores)], ["---"] * (1 + len(scores))]
    rows += [[_text(name), *(str(column.get(name, "")) for column in columns)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def card_text(model: VisionPreTrainedModel, processor: VisionImageProcessor | None, facts: CardFacts) -> str:
    parts: list[str | None] = [CARD_SIGNATURE, f"# {_text(facts.name)}", _summary(model, processor, facts)]
    parts += ["## Use", _code("python", facts.usage.example.replace("SOURCE", _LOCAL_SOURCE))]
    parts.append("The model's code is saved with it. After `import hf_vit_igpt`, `trust_remote_code` is not needed.")
    if facts.scores:
        parts += ["## Scores", _score_table(facts.scores), facts.remark]
    parts += [f"![{title}]({name})" for name, title in PLOTS.items() if name in facts.plots]
    parts += ["## Training", f"Saved with hf-vit-igpt {__version__}.", facts.command and _code("sh", facts.command)]
    body = "\n\n".join(filter(None, parts))
    return f"---\n{_metadata(facts).to_yaml()}\n---\n\n{body}\n"


def published_card(text: str, repo_id: str, revision: str | None, license: str | None, earlier: Path | None) -> str:
    """The card with its example pointing at the repository. It keeps the licence of the `earlier` card there."""
    source = f"name, revision = {json.dumps(repo_id)}, {json.dumps(revision or 'main')}"
    card = ModelCard(text.replace(_LOCAL_SOURCE, source))
    card.data["license"] = (
        license or card.data.get("license") or (earlier and ModelCard.load(earlier).data.get("license"))
    )
    return str(card)


def saved_card(model: str) -> str | None:
    """The file, of a folder or a Hub id."""
    name, _, revision = (model, "", "") if os.path.isdir(model := os.path.expanduser(model)) else model.partition("@")
    with suppress(OSError):
        return cached_file(name, CARD_NAME, revision=revision or None)
    return None


def measured_score(model: str, metric: str) -> str | None:
    """In words, from the card: the test split's or else the validation split's."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        results = ModelCard(Path(saved_card(model) or "").read_text("utf-8-sig")).data.get("eval_results") or []
        for best in sorted(results, key=lambda each: (each.dataset_split != "test", each.metric_type != metric)):
            return f"{best.dataset_split} {best.metric_type.replace('_', ' ')} {best.metric_value}"
    return None
