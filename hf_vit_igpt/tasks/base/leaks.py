"""How a split's scores without its leaks are shown. A leak is a held-out image that is a copy of a training image."""

from collections.abc import Mapping
from typing import Any

from ...console import format_score

WITHOUT_LEAKS = "without_leaks"


def describe_leaks(split: str, scores: Mapping[str, Any], metric: str) -> str | None:
    """A sentence for the console, the report and the card. None if the split has no leak."""
    if WITHOUT_LEAKS not in scores:
        return None
    rest = scores[WITHOUT_LEAKS]
    num_leaks = scores["num_images"] - rest["num_images"]
    opening = f"{num_leaks:,} of the {scores['num_images']:,} {split} images are copies of training images."
    if metric not in rest:
        return f"{opening} Without these leaks, too few images are left to score."
    return f"{opening} Without these leaks: {format_score(metric, rest[metric])}, on {rest['num_images']:,} images."


def flatten_scores(scores_by_split: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """For a table: the scores without leaks become a split of their own, such as `test_without_leaks`."""
    flat = {}
    for split, scores in scores_by_split.items():
        flat[split] = {name: value for name, value in scores.items() if name != WITHOUT_LEAKS}
        if WITHOUT_LEAKS in scores:
            flat[f"{split}_{WITHOUT_LEAKS}"] = dict(scores[WITHOUT_LEAKS])
    return flat
