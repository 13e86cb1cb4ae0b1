"""Flags for the options that the tasks declare."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..tasks import TASKS
from ..tasks.base.options import Option
from ..tasks.base.task import Task
from .parsing import SWITCH, Parser


def add_task_flags(
    parser: Parser, options_of: Callable[[Task], Iterable[Option]], for_any_model: Sequence[Option] = ()
) -> None:
    """Add one flag for each option name. Its help says which tasks take it."""
    declarations: dict[str, dict[str, Option]] = defaultdict(dict)  # by the option's name, then by the task's
    for task in TASKS:
        for option in options_of(task):
            if option not in for_any_model:
                declarations[option.name][task.name] = option
    for option in for_any_model:
        declarations[option.name]["any model"] = option
    for name, by_task in declarations.items():
        first = next(iter(by_task.values()))
        parser.add_argument(f"--{name}", help=_describe(by_task), **_parsing_arguments(first))


def _describe(by_task: dict[str, Option]) -> str:
    task_names_by_text = defaultdict(list)
    for task_name, option in by_task.items():
        has_default = option.default is not None and option.type is not bool
        text = f"{option.help} ({option.default})" if has_default else option.help
        task_names_by_text[text].append(task_name)
    return "; ".join(f"{', '.join(names)}: {text}" for text, names in task_names_by_text.items())


def _parsing_arguments(option: Option) -> dict[str, Any]:
    if option.type is bool:
        # Without a default, the task decides, so the flag must also be able to say "false".
        return SWITCH if option.default is None else {"action": "store_true"}
    arguments: dict[str, Any] = {"type": option.type}
    if option.choices:
        arguments["choices"] = option.choices
    if option.is_list:
        arguments["nargs"] = "+"
    if option.takes_images:
        arguments["metavar"] = "PATH"
    return arguments
