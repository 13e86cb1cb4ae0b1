"""The message of a refusal. Each remedy is tried on the folder first, so that every command that is shown works."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...models.errors import FileError, InputError
from ..mask_encoding import choose_mask_encoding, summarize_masks
from ..masks import look_like_masks
from ..options import ANOMALIES, BOXES, IMAGES, LABELS, MASKS, PAIRS, TASK_OF_TARGET, VALUES, ReadOptions, format_flags
from .choice import ANNOTATED_TARGETS, choose_reading, read_target
from .folder import Folder, LayoutError, Remedy
from .namesakes import suggest_templates
from .reading import Reading

_MAX_COMMANDS = 6
_MAX_TRIALS = 40
_MAX_DEPTH = 3  # of remedies on top of one another
_MAX_GLOBS = 12
_MASKS_TRIED = 8


def format_inspect_command(source: object, options: ReadOptions) -> str:
    flags = {"task": options.task} | asdict(options) | {"group_by": None}  # `inspect` makes no validation split
    return shlex.join(["hf-vit-igpt", "inspect", str(source), *format_flags(flags)])


@dataclass(frozen=True)
class _Command:
    """A remedy that works."""

    remedy: Remedy
    options: ReadOptions
    reading: Reading

    def is_unlikely(self, commands: list["_Command"]) -> bool:
        """Few people mean to drop all annotations, or to take masks or degraded images for examples."""
        images = self.reading.files_in("image")
        if self.reading.target == IMAGES and self.options.target not in (PAIRS, ANOMALIES):
            return any(each.reading.target != IMAGES and not each.remedy.defies_names for each in commands)
        photos = (images, self.reading.files_in("degraded"))
        if self.options.mask_pattern and any(map(look_like_masks, photos)):
            return True
        partners = {file for each in commands for file in each.reading.files_in("mask", "degraded")}
        return len(self.options.exclude) > _MAX_GLOBS or (self.remedy.defies_names and not partners.isdisjoint(images))


def _have_classes(masks: list[Path], reading: Reading) -> bool:
    """Whether a sample's values can be read as classes. Where defects are rare, it may hold only empty masks."""
    try:
        sample = list(summarize_masks(masks[:: 1 + len(masks) // _MASKS_TRIED]))
        if any(len(mask.values) > 1 for mask in sample):
            choose_mask_encoding(sample, reading.match.label_map)
    except FileError:  # one bad file is a defect, which the command then lists
        return True
    except InputError:
        return False
    return True


def _can_be_learned(folder: Folder, reading: Reading) -> bool:
    target = folder.options.target
    if "train" in folder.split_folders.values() and "train" not in reading.splits:
        return False
    if target in (IMAGES, PAIRS, ANOMALIES):
        return True
    if reading.target == IMAGES:
        return target is None
    annotations = reading.annotations()
    trained = list(annotations.get("train", next(iter(annotations.values()))).values())
    if reading.target == LABELS:
        return len(set(map(str, trained))) > 1 and not reading.has_one_class
    if masks := reading.files_in("mask"):
        return look_like_masks(masks) and _have_classes(masks, reading)
    return reading.target not in (MASKS, BOXES) or trained[0] is not None


class _Trials:
    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self.files = files
        self.tried: list[ReadOptions] = []

    def run(self, remedy: Remedy, options: ReadOptions, depth: int = 1) -> Iterator[_Command]:
        """The remedy if it works, or else with the further remedies that make it work."""
        changes: dict[str, Any] = remedy.options | {"exclude": [*options.exclude, *remedy.options.get("exclude", ())]}
        if changes.get("target", LABELS) != LABELS:
            changes["hold_out_classes"] = False
        options = replace(options, **changes)
        if options in self.tried or len(self.tried) >= _MAX_TRIALS:
            return
        self.tried.append(options)
        try:
            folder = Folder(self.root, self.files, options)
            reading = choose_reading(folder)
        except InputError as error:
            remedies = error.remedies if isinstance(error, LayoutError) and depth < _MAX_DEPTH else ()
            for further in [each for each in remedies if "mask_pattern" not in each.options]:
                purpose = f"{remedy.purpose}, and {further.purpose[0].lower()}{further.purpose[1:]}"
                both = Remedy(purpose, further.options, remedy.defies_names or further.defies_names)
                yield from self.run(both, options, depth + 1)
            return
        if _can_be_learned(folder, reading):
            skips = options.skip_bad_images or bool(reading.match.defects)
            yield _Command(remedy, replace(options, skip_bad_images=skips), reading)

    def has_target(self, options: ReadOptions, target: str) -> bool:
        """Without being asked for it: any images can be restored, and any masks can give boxes."""
        try:
            return read_target(Folder(self.root, self.files, replace(options, target=None)), target) is not None
        except InputError:
            return False


def _find_commands(error: LayoutError, trials: _Trials, options: ReadOptions) -> list[_Command]:
    commands: list[_Command] = []
    target = options.target or MASKS
    if target in (MASKS, PAIRS) and not options.mask_pattern and not trials.has_target(options, target):
        with suppress(InputError):
            for remedy in suggest_templates(Folder(trials.root, trials.files, options), target):
                commands += trials.run(remedy, options, _MAX_DEPTH - 1)
    for remedy in (*error.remedies, *error.other_remedies):
        commands += trials.run(remedy, options)

    if options.target is not None:
        offered = {options.target, *(command.options.target for command in commands)}
        trials.tried.clear()
        for other in (*ANNOTATED_TARGETS, VALUES):
            if other not in offered and trials.has_target(options, other):
                commands += trials.run(
                    Remedy(f"It fits {TASK_OF_TARGET[other]}", {"target": other}), options, _MAX_DEPTH
                )
    if not commands:
        plain = ReadOptions(include=options.include, exclude=options.exclude)
        commands += trials.run(Remedy("To learn from the images alone", {"target": IMAGES}), plain)
    return commands


def explain_refusal(
    error: LayoutError, source: object, root: Path, files: list[Path], options: ReadOptions
) -> InputError:
    commands = _find_commands(error, _Trials(root, files), options)
    commands = [command for command in commands if not command.is_unlikely(commands)] or commands
    lines = [f"{error}."]
    shown: list[object] = []
    for command in commands:
        outcome = command.reading.annotations()
        if outcome not in shown and len(shown) < _MAX_COMMANDS:
            shown.append(outcome)
            lines += [f"{command.remedy.purpose}:", f"  {format_inspect_command(source, command.options)}"]
    if shown:
        lines.append("`train`, `evaluate` and `load_images` take the same options.")
    return InputError("\n".join(lines))
