"""The layouts of a folder, and the choice among them. Evidence that no layout explains stops the reading."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...models.errors import InputError
from ..evidence.folder import Folder, UnclearError
from ..evidence.tables import has_metadata
from ..evidence.twins import twins_in
from ..evidence.unexplained import check_files, check_mirrors
from .box_table import BOX_TABLE
from .coco import COCO
from .cvat import CVAT
from .file_names import FILE_NAMES
from .folders import FOLDERS, class_names_in, folder_classes
from .label_studio import LABEL_STUDIO
from .labelme import LABELME
from .layout import BOXES, IMAGES, LABELS, MASKS, PAIRS, Fit, Layout, Reading
from .market import MARKET
from .masks import MASK_FILES
from .pairs import PAIRED_FILES
from .table import TABLE
from .unlabelled import UNLABELLED
from .voc import VOC
from .yolo import YOLO

logger = logging.getLogger(__name__)

_ANNOTATED = (COCO, VOC, YOLO, LABELME, CVAT, LABEL_STUDIO, BOX_TABLE)
_IMPLIED = (FILE_NAMES, FOLDERS)  # no file states their labels
# For each target, the layouts that may give it. The first that fits is read.
_CANDIDATES = {
    LABELS: (MARKET, TABLE, LABELME, CVAT, LABEL_STUDIO, *_IMPLIED),
    MASKS: (MASK_FILES, TABLE, *_ANNOTATED),
    BOXES: (*_ANNOTATED, TABLE),
    PAIRS: (PAIRED_FILES,),
    IMAGES: (UNLABELLED,),
}
LAYOUTS = {layout.name: layout for layouts in _CANDIDATES.values() for layout in layouts}
TARGETS = tuple(_CANDIDATES)
TASK_OF_TARGET = {LABELS: "classification", MASKS: "segmentation", BOXES: "detection", PAIRS: "restoration"}


class Choice(NamedTuple):
    layout: Layout
    fit: Fit
    target: str


def _fitting(folder: Folder, target: str) -> Iterator[Choice]:
    layouts = _CANDIDATES[target]
    if target == LABELS and folder.options.label_pattern:
        layouts = (FILE_NAMES,)
    elif has_metadata(folder) and TABLE in layouts:
        layouts = (TABLE, *layouts)
    for layout in layouts:
        try:
            fit = layout.fit(folder)
        except InputError as error:
            if layout in _ANNOTATED and target == LABELS:
                raise UnclearError(f"{error}. To read class folders all the same, pass --layout folders") from error
            raise
        if fit is not None and target in fit.targets:
            yield Choice(layout, fit, target)


def other_tasks(folder: Folder, *besides: str) -> dict[str, Choice]:
    """The tasks that a folder fits."""
    found = {}
    for target, task in TASK_OF_TARGET.items():
        with suppress(InputError):
            if target not in besides and (choice := _choice(folder, target)):
                found[task] = choice
    return found


def _fits_others(folder: Folder, *besides: str) -> str:
    return " and ".join(f"{task} ({choice.fit.why})" for task, choice in other_tasks(folder, *besides).items())


def _boxes_agree(folder: Folder, choice: Choice) -> bool:
    """Whether each class folder has boxes of a class of its own."""
    counts: dict[str | None, Counter] = defaultdict(Counter)
    for rows in choice.layout.read(folder, BOXES).splits.values():
        for image, row in rows.items():
            counts[folder_classes(folder).get(image)].update(row["objects"].names)
    commonest = [names.most_common(1)[0] for names in counts.values() if names]
    are_pure = sum(count for _, count in commonest) > 0.9 * sum(names.total() for names in counts.values())
    return None not in counts and are_pure and len(dict(commonest)) == len(commonest) > 1


def _check_implied(folder: Folder, choice: Choice) -> None:
    flag, boxed = f"--layout {choice.layout.name}", None
    for layout in _ANNOTATED:
        try:
            boxed = boxed or ((fit := layout.fit(folder)) and Choice(layout, fit, BOXES))
            is_clear = not boxed or _boxes_agree(folder, boxed)
        except InputError as error:
            raise UnclearError(f"{error}. To ignore the annotations, pass {flag}") from error
        if not is_clear:
            raise UnclearError(
                f"{folder.root} fits {_fits_others(folder, LABELS)}. For classification, {choice.fit.why}: if those "
                f"are the classes, pass {flag}"
            )
        if boxed:
            break
    check_mirrors(folder)
    check_files(folder, sidecars_too=not boxed)


def _choice(folder: Folder, target: str) -> Choice | None:
    choice = next(_fitting(folder, target), None)
    if choice and choice.layout is FOLDERS and len(class_names_in(folder)) == 1 and twins_in(folder).masks:
        if not all(kind.is_sure for kind in twins_in(folder).masks):
            check_mirrors(folder)
        return None  # that folder holds the photos
    if choice and choice.layout in _IMPLIED and not folder.options.label_pattern:
        _check_implied(folder, choice)
    elif choice and choice.layout in (MASK_FILES, PAIRED_FILES):
        check_files(folder, sidecars_too=False)
    return choice


def _likely_targets(folder: Folder) -> list[str]:
    classes, kinds = folder_classes(folder), twins_in(folder).masks
    pairs = [kind.pairs[0] for kind in kinds]
    # Masks that lie inside the class folders are an addition to a dataset of classes.
    inside = all(classes.get(image) in set(image.parent.parts) & set(mask.parts) for image, mask in pairs) and all(
        folder.parts(image)[0] == folder.parts(mask)[0] for image, mask in pairs
    )
    is_stated = has_metadata(folder) or folder.options.label_column or folder.options.label_pattern
    boxes = [BOXES] * folder.options.boxes
    if is_stated:
        return [LABELS, MASKS, *boxes]
    if not kinds and PAIRED_FILES.fit(folder):
        return [*boxes, PAIRS]
    return [*boxes, *([LABELS, MASKS] if inside or not all(kind.is_sure for kind in kinds) else [MASKS, LABELS]), PAIRS]


def _named_choice(folder: Folder, name: str) -> Choice:
    layout, target = LAYOUTS[name], folder.options.target
    if (fit := layout.fit(folder)) is None:
        others = ", ".join(choice.layout.name for choice in other_tasks(folder).values())
        raise InputError(f"the layout {name} does not fit {folder.root}" + f"; {others} would" * bool(others))
    if target not in (*fit.targets, None, IMAGES, PAIRS):
        raise InputError(f"as {name}, {folder.root} has no {target}, only {' and '.join(fit.targets)}")
    return Choice(layout, fit, target if target in fit.targets else BOXES if BOXES in fit.targets else fit.targets[0])


def choose_and_read(folder: Folder) -> tuple[Choice, Reading]:
    target, doubt = folder.options.target, None
    if folder.options.layout is not None:
        choice = _named_choice(folder, folder.options.layout)
        return choice, choice.layout.read(folder, choice.target)
    tried = {None: None, IMAGES: [LABELS], PAIRS: [PAIRS, LABELS]}.get(target, [str(target)]) or _likely_targets(folder)
    for each in tried:
        if (target, each) == (PAIRS, LABELS) and twins_in(folder).mirrors:
            check_mirrors(folder)  # or degraded images would be taken for clean ones
        try:
            if found := _choice(folder, each):
                return found, found.layout.read(folder, each)
        except UnclearError as error:
            doubt = doubt or error
    if target not in (IMAGES, PAIRS):
        if doubt:
            raise doubt
        if target is not None and (others := _fits_others(folder, target)):
            raise InputError(f"{folder.root} has no {target} for {TASK_OF_TARGET[target]}; it fits {others}")
        check_mirrors(folder)
        check_files(folder)
    elif doubt:
        logger.info(f"No labels are read, since {doubt}")
    return Choice(UNLABELLED, Fit("nothing gives the images a label", (IMAGES,)), IMAGES), UNLABELLED.read(
        folder, IMAGES
    )
