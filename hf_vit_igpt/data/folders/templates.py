"""Path templates such as `{split}/images/{id}_*.tif`."""

import re

import parse

from ...models.errors import InputError
from ..files import normalize_unicode
from .split_names import subset_named

FIELDS = ("split", "label", "group", "id")

_PATTERN_OF_TYPE = {
    "Name": r"[^/]+?",
    # A class takes all the words that it can, so `{label}_{id}` finds `great_dane` in `great_dane_12`.
    "Label": r"[^/]+?(?:[_ -][^\W\d_]+)*",
    "Any": r"[^/]*?",
    "Folders": r"(?:[^/]+/)*",
}
_TYPES = {name: parse.with_pattern(pattern)(lambda text: text) for name, pattern in _PATTERN_OF_TYPE.items()}


class Template:
    def __init__(self, option: str, text: str) -> None:
        fields = set(re.findall(r"\{([^{}]*)\}", text))
        if not fields <= set(FIELDS) or re.search("[{}]", re.sub(r"\{\w+\}", "", text)):
            raise InputError(f"{option}={text!r} may hold only the fields {{split}}, {{label}}, {{group}} and {{id}}")
        typed = re.sub(r"\{(split|group|id)\}", r"{\1:Name}", normalize_unicode(text).removeprefix("./"))
        typed = typed.replace("{label}", "{label:Label}").replace("**/", "{:Folders}").replace("*", "{:Any}")
        self._parser = parse.compile(typed, _TYPES)

    def match(self, path: str) -> dict[str, str] | None:
        """The path's fields, with `split` under its standard name. None if it does not fit, or names no split."""
        result = self._parser.parse(path)
        if result is None:
            return None
        fields = dict(result.named)
        if "split" in fields:
            fields["split"] = subset_named(fields["split"])
        return fields if all(fields.values()) else None


def strip_fields(template: str) -> str:
    """The text that every matching path has."""
    return re.sub(r"\{\w+\}|\*", "", template)
