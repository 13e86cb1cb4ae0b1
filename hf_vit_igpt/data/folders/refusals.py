"""The message of a refusal. Each remedy is tried on the folder first, so that every command that is shown works."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ...models.errors import InputError
from ..mask_encoding import choose_mask_encoding, summarize_masks
from ..options import ANOMALIES, BOXES, IMAGES, LABELS, MASKS, PAIRS, VALUES, ReadOptions, format_flags
from .choice import ANNOTATED_TARGETS, choose_reading, count_classes, read_target
from .folder import Folder, LayoutError, Remedy
from .reading import Reading
from .templates import derive_templates, input_likeness, mask_likeness

_MAX_COMMANDS = 6
_MAX_TRIALS = 40
_MAX_DEPTH = 3  # of remedies on top of one another
_MASKS_TRIED = 8


def find_task_name(options: ReadOptions) -> str | None:
    """The first task that reads data with these options' target."""
    from ...tasks import TASKS  # the tasks import this package, and only a message needs their names

    for task in TASKS:
        declared = task.data.data_options
        if (declared["target"], declared.get("hold_out_classes", False)) == (options.target, options.hold_out_classes):
            return task.name
    return None


def format_inspect_command(source: object, options: ReadOptions) -> str:
    task = find_task_name(options)
    flags = {"task": task} | asdict(options) | {"group_by": None}  # `inspect` makes no validation split
    return shlex.join(["hf-vit-igpt", "inspect", str(source), *format_flags(flags)])


def _apply(remedy: Remedy, options: ReadOptions) -> ReadOptions:
    changes: dict[str, Any] = remedy.options | {"exclude": [*options.exclude, *remedy.options.get("exclude", ())]}
    if changes.get("target", LABELS) != LABELS:
        changes["hold_out_classes"] = False
    return replace(options, **changes)


def _can_be_learned(folder: Folder, reading: Reading) -> bool:
    options = folder.options
    if "train" in folder.split_folders.values() and "train" not in reading.splits:
        return False
    if options.target in (IMAGES, PAIRS, ANOMALIES):
        return True
    if reading.target == IMAGES:
        return options.target is None
    annotations = reading.annotations()
    trained = list(annotations.get("train", next(iter(annotations.values()))).values())
    if reading.target == LABELS:
        return count_classes(reading) > 1 and (options.target is None or len(set(map(str, trained))) > 1)
    if reading.target == MASKS and isinstance(trained[0], Path):
        sample = trained[:: 1 + len(trained) // _MASKS_TRIED]
        choose_mask_encoding(summarize_masks(sample, len(sample)), reading.match.label_map)  # raises for photos
    return reading.target not in (MASKS, BOXES) or trained[0] is not None


class _Trials:
    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self.files = files
        self.tried: list[ReadOptions] = []

    def run(self, remedy: Remedy, options: ReadOptions, depth: int = 1) -> Iterator[tuple[str, ReadOptions]]:
        """The remedy's purpose and options if it works, or those of further remedies that make it work."""
        options = _apply(remedy, options)
        if options in self.tried or len(self.tried) >= _MAX_TRIALS:
            return
        self.tried.append(options)
        try:
            folder = Folder(self.root, self.files, options)
            reading = choose_reading(folder)
            if _can_be_learned(folder, reading):
                yield (
                    remedy.purpose,
                    replace(options, skip_bad_images=options.skip_bad_images or bool(reading.match.defects)),
                )
        except LayoutError as error:
            if depth < _MAX_DEPTH:
                for further in error.remedies:
                    for purpose, working in self.run(further, options, depth + 1):
                        both = f"{remedy.purpose}, and {purpose[0].lower()}{purpose[1:]}"
                        yield (purpose if purpose.startswith(remedy.purpose) else both), working
        except InputError:
            return


def _pairing_remedy(purpose: str, target: str, images: str, partners: str) -> Remedy:
    return Remedy(purpose, {"target": target, "layout": None, "image_pattern": images, "mask_pattern": partners})


def _template_remedies(root: Path, files: list[Path], options: ReadOptions) -> list[Remedy]:
    if options.mask_pattern:
        return []
    try:
        folder = Folder(root, files, options)
    except InputError:
        return []
    paths = [folder.relative(image) for image in folder.images]
    remedies = []
    if options.target in (None, MASKS, LABELS) and not _has_target(root, files, options, MASKS):
        for images, masks in derive_templates(paths, mask_likeness):
            remedies.append(_pairing_remedy(f"If {masks} are masks", MASKS, images, masks))
    if options.target in (None, PAIRS) and not _has_target(root, files, options, PAIRS):
        for images, inputs in derive_templates(paths, input_likeness):
            # Any two series of files can be read as pairs, so a name must suggest it unless the task does.
            if options.target == PAIRS or all(input_likeness(inputs)):
                remedies.append(_pairing_remedy(f"If {inputs} are the degraded inputs", PAIRS, images, inputs))
    return remedies


def explain_refusal(
    error: LayoutError, source: object, root: Path, files: list[Path], options: ReadOptions
) -> InputError:
    trials = _Trials(root, files)
    working: list[tuple[str, ReadOptions]] = []
    for remedy in _template_remedies(root, files, options)[:_MAX_COMMANDS]:
        working += trials.run(remedy, options, _MAX_DEPTH)
    remedies = [*error.remedies, *error.other_remedies]
    working += islice((found for remedy in remedies for found in trials.run(remedy, options)), _MAX_COMMANDS)
    trials.tried.clear()
    if options.target is not None:
        for target in (*ANNOTATED_TARGETS, VALUES):
            is_offered = any(found.target == target for _, found in working)
            if target != options.target and not is_offered and _has_target(root, files, options, target):
                name = find_task_name(ReadOptions(target=target))
                working += trials.run(Remedy(f"It fits {name}", {"target": target}), options, _MAX_DEPTH)
    if not working:
        plain = ReadOptions(include=options.include, exclude=options.exclude)
        working += islice(trials.run(Remedy("To learn from the images alone", {"target": IMAGES}), plain), 1)
    lines = [f"{error}."]
    for purpose, found in working:
        lines += [f"{purpose}:", f"  {format_inspect_command(source, found)}"]
    if working:
        lines.append("`train`, `evaluate` and `load_images` take the same options.")
    return InputError("\n".join(lines))


def _has_target(root: Path, files: list[Path], options: ReadOptions, target: str) -> bool:
    """Without being asked for it: any images can be restored, and any masks can give boxes."""
    try:
        return read_target(Folder(root, files, replace(options, target=None)), target) is not None
    except InputError:
        return False
