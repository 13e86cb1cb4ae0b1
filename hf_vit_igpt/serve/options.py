"""Checking the options of a request, by the task's declarations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from ..models.errors import InputError
from ..tasks.base.options import Option


def value_options(options: Iterable[Option]) -> list[Option]:
    """Those that a request can give as one number or word. No request may name a file on this machine."""
    return [option for option in options if not (option.takes_images or option.is_for_files or option.is_list)]


def options_model(options: Iterable[Option]) -> type[BaseModel]:
    """A pydantic model with a field for each option. FastAPI turns it into query parameters and their OpenAPI spec."""
    fields: dict[str, Any] = {}
    for option in options:
        value_type: Any = Literal[option.choices] if option.choices else option.type
        bounds: dict[str, Any] = {
            "gt" if option.excludes_minimum else "ge": option.minimum,
            "lt" if option.excludes_maximum else "le": option.maximum,
        }
        field = Field(option.default, description=option.help, **bounds)
        fields[option.name] = (value_type, field)
    return create_model("Options", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)


def parse_options(values: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    """The values of the page's controls, with their declared types. An emptied control stands for the default."""
    given = {name: value for name, value in values.items() if value not in (None, "")}
    try:
        return options_model(options)(**given).model_dump(exclude_none=True)
    except ValidationError as error:
        raise InputError(describe_errors(error.errors())) from error


def describe_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """pydantic's errors as one line."""
    sentences = []
    for error in errors:
        name = error["loc"][-1]
        if error["type"] == "extra_forbidden":
            sentences.append(f"{name} does not apply to this model; /openapi.json lists its options")
        else:
            sentences.append(f"{name}: {error['msg']}")
    return "; ".join(sentences)
