"""Records the names, arguments and flags that programs may rely on.

python tests/public_surface.py

It adds to the record and never removes from it.
"""

import inspect
import json
from dataclasses import fields
from pathlib import Path

from transformers import TrainingArguments

import hf_vit_igpt
from hf_vit_igpt.cli.commands import COMMANDS
from hf_vit_igpt.cli.parsing import Parser
from hf_vit_igpt.cli.train import train_parser
from hf_vit_igpt.tasks import TASKS

RECORD = Path(__file__).parent / "fixtures" / "public_surface.json"
METHODS = ("__init__", "forward", "features", "sample", "fill", "from_preset", "fit", "decode", "region", "preprocess")
PREDICTOR_METHODS = ("__call__", "stream", "embed")


def parameters(function):
    """Positional ones with their place, since moving one breaks its callers."""
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return [
        f"{place}: " * (each.kind is each.POSITIONAL_OR_KEYWORD) + str(each.replace(annotation=each.empty))
        for place, each in enumerate(listed)
    ]


def surface():
    found = {"names": hf_vit_igpt.__all__, "tasks": sorted(task.name for task in TASKS)}
    stock = {field.name for field in fields(TrainingArguments)}
    for name in hf_vit_igpt.__all__:
        public = getattr(hf_vit_igpt, name)
        if inspect.isfunction(public):
            found[name] = parameters(public)
        elif issubclass(public, Exception):
            found[name] = [base.__name__ for base in public.__bases__]
        elif hasattr(public, "presets"):
            found[name] = [*(f"{field.name}={field.default!r}" for field in public.own_fields()), *public.presets]
        elif issubclass(public, TrainingArguments):
            found[name] = [f"{field.name}={field.default!r}" for field in fields(public) if field.name not in stock]
        else:
            methods = METHODS + PREDICTOR_METHODS * (name == "Predictor")
            found |= {
                f"{name}.{method}": parameters(getattr(public, method)) for method in methods if hasattr(public, method)
            }
    for name, command in COMMANDS.items():
        parser = train_parser() if command.add_flags is None else Parser()
        if command.add_flags is not None:
            command.add_flags(parser)
        ours = [action for action in parser._actions if name != "train" or action.dest not in stock]
        found[f"hf-vit-igpt {name}"] = [(action.option_strings or [action.dest])[0] for action in ours]
    return found


if __name__ == "__main__":
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name, entries in surface().items():
        record[name] = list(dict.fromkeys([*record.get(name, []), *entries]))
    RECORD.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in record.items()) + "\n}\n")
