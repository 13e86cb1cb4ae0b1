"""A model card, written offline from what a run measured."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from .. import __version__
from ..data.loading import is_hub_id
from ..models.base_config import height_and_width

logger = logging.getLogger(__name__)

CARD_NAME = "README.md"
PICTURES = {
    "curves.png": "Learning curves",
    "samples.png": "Samples",
    "report/confusion_matrix.png": "Confusion matrix",
}

_SIGNATURE = "<!-- Written by hf-vit-igpt, which rewrites this file unless this line is removed. -->"
_LOCAL_SOURCE = 'name, revision = ".", None  # this folder'
_CLASSES_SHOWN = 100


@dataclass
class RunFacts:
    """`base_model` and `dataset` may be local paths; the card gives no more of them than the data's last name."""

    name: str
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)  # by split
    base_model: str | None = None
    dataset: str | None = None
    license: str | None = None
    command: str | None = None
    tags: Sequence[str] = ()


def _text(words: Any) -> str:
    """Users' words on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([!-+.:-@\[-`{-~])", r"\\\1", " ".join(str(words).split()))


def _code(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def _dataset_name(dataset: str) -> str:
    path = os.path.expanduser(dataset)  # noqa: PTH111, as free text need not be a valid path
    return Path(path).resolve().name if os.path.exists(path) else dataset  # noqa: PTH110


def _metrics(scores: dict[str, Any]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in scores.items() if isinstance(value, float)}


def _metadata(task: Any, facts: RunFacts) -> ModelCardData:
    dataset_id = facts.dataset if is_hub_id(facts.dataset) else None
    dataset = dataset_id or "imagefolder", _dataset_name(facts.dataset or "unnamed")
    results = [
        EvalResult(task.hub_task, *dataset, name, value, dataset_split=split)
        for split, scores in facts.scores.items()
        for name, value in _metrics(scores).items()
        if "/" not in name  # per-class scores stay in the table
    ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=task.hub_task,
        license=facts.license,
        base_model=facts.base_model if is_hub_id(facts.base_model) else None,
        datasets=dataset_id and [dataset_id],
        tags=["hf-vit-igpt", task.name, *facts.tags],
        model_name=facts.name if results else None,
        eval_results=results or None,
    )


def _summary(task: Any, model: Any, processor: Any, facts: RunFacts) -> str:
    height, width = height_and_width(model.config.image_size)
    is_fixed = getattr(processor, "output_size", True)
    size = f"{height} pixels high and {width} wide" if is_fixed else "of any shape"
    sentences = [
        f"`{type(model).__name__}` with {model.num_parameters():,} parameters, for the {task.name} task, "
        f"on pictures {size}."
    ]
    if facts.base_model:
        sentences.append(
            f"It starts from {_text(facts.base_model) if is_hub_id(facts.base_model) else 'a local model'}."
        )
    if facts.dataset:
        sentences.append(f"The training data is {_text(_dataset_name(facts.dataset))}.")
    if (names := model.config.class_names)[0] != "LABEL_0":
        more = f" and {len(names) - _CLASSES_SHOWN} more" * (len(names) > _CLASSES_SHOWN)
        sentences.append(f"Its classes are: {', '.join(map(_text, names[:_CLASSES_SHOWN]))}{more}.")
    return " ".join(sentences)


def _score_table(scores: dict[str, dict[str, Any]]) -> str:
    columns = [{"images": split.get("num_images", ""), **_metrics(split)} for split in scores.values()]
    names = dict.fromkeys(name for column in columns for name, value in column.items() if value != "")
    rows = [["", *map(_text, scores)], ["---"] * (1 + len(scores))]
    rows += [[_text(name), *(str(column.get(name, "")) for column in columns)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def is_generated(card: Path) -> bool:
    """Written by this package, or the card that transformers uploads with its fields still empty."""
    content = card.read_bytes()
    is_blank = b"This model card has been automatically generated." in content and content.count(b"Needed]") >= 30
    return _SIGNATURE.encode() in content or is_blank


def remove_card(folder: Path) -> None:
    """For when the model that it describes is replaced."""
    if (folder / CARD_NAME).exists() and is_generated(folder / CARD_NAME):
        for name in (CARD_NAME, *PICTURES):
            (folder / name).unlink(missing_ok=True)


def write_card(folder: Path, task: Any, model: Any, processor: Any, facts: RunFacts) -> None:
    file = folder / CARD_NAME
    if file.exists() and not is_generated(file):
        logger.warning(f"{file} is your own, so no model card replaces it.")
        return
    parts: list[str | None] = [_SIGNATURE, f"# {_text(facts.name)}", _summary(task, model, processor, facts)]
    parts += ["## Use", _code("python", task.usage.replace("SOURCE", _LOCAL_SOURCE))]
    parts.append("The model's code is saved with it. After `import hf_vit_igpt`, `trust_remote_code` is not needed.")
    if facts.scores:
        parts += ["## Scores", _score_table(facts.scores), task.remark]
    parts += [f"![{title}]({name})" for name, title in PICTURES.items() if (folder / name).exists()]
    parts += ["## Training", f"Trained with hf-vit-igpt {__version__}.", facts.command and _code("sh", facts.command)]
    body = "\n\n".join(filter(None, parts))
    file.write_text(f"---\n{_metadata(task, facts).to_yaml()}\n---\n\n{body}\n", encoding="utf-8")


def published_card(file: Path, repo_id: str, revision: str | None, license: str | None, earlier: Path | None) -> str:
    """The card with its example pointing at the repository. It keeps the licence of the `earlier` card there."""
    source = f"name, revision = {json.dumps(repo_id)}, {json.dumps(revision or 'main')}"
    card = ModelCard(file.read_text(encoding="utf-8-sig").replace(_LOCAL_SOURCE, source))
    card.data["license"] = (
        license or card.data.get("license") or (earlier and ModelCard.load(earlier).data.get("license"))
    )
    return str(card)
