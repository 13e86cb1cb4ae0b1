"""Which layout reads a folder: the one that accounts for all its files. If none does, or two do, reading stops."""

from collections.abc import Sequence
from contextlib import suppress

from ...models.errors import InputError
from ..anomalies import is_good_name
from ..layouts import FILE_NAMES, INSTANCE_MASKS, LAYOUTS, MASK_FILES, UNLABELLED
from ..layouts.layout import Layout
from ..options import ANOMALIES, BOXES, IMAGES, LABELS, MASKS, PAIRS, VALUES
from ..values import NO_VALUES
from .folder import Folder, LayoutError, Remedy
from .paired_files import find_masks
from .reading import Reading, complete_reading

ANNOTATED_TARGETS = (BOXES, MASKS, LABELS, PAIRS)  # where a folder offers several, the first is read


def _candidate_layouts(folder: Folder, target: str) -> list[Layout]:
    options = folder.options
    if options.layout:
        layouts = [layout for layout in LAYOUTS if layout.name == options.layout]
    elif target == LABELS and options.has_label_pattern:
        layouts = [FILE_NAMES]
    elif options.mask_pattern and target in (MASKS, BOXES):
        layouts = [MASK_FILES, INSTANCE_MASKS]
    else:
        layouts = list(LAYOUTS)
    return [layout for layout in layouts if target in layout.targets]


def _merge(errors: Sequence[InputError]) -> LayoutError:
    """The first error's message, with the remedies of all."""
    merged = LayoutError(str(errors[0]), *getattr(errors[0], "remedies", ()))
    for error in errors:
        if isinstance(error, LayoutError):
            merged.other_remedies += [*error.remedies, *error.other_remedies]
    return merged


def _two_fit(folder: Folder, readings: Sequence[Reading]) -> LayoutError:
    reasons = "; or ".join(f"as {reading.layout.name}, since {reading.match.why}" for reading in readings)
    remedies = [
        Remedy(f"To read it as {reading.layout.name}", {"layout": reading.layout.name, "target": reading.target})
        for reading in readings
    ]
    return LayoutError(f"{folder.root} can be read in several ways: {reasons}", *remedies)


def count_classes(reading: Reading) -> int:
    return len({str(label) for labels in reading.annotations().values() for label in labels.values() if label})


def _read_target(folder: Folder, target: str) -> Reading | None:
    readings: list[Reading] = []
    errors: list[InputError] = []
    for layout in _candidate_layouts(folder, target):
        try:
            if match := layout.read(folder, target):
                readings.append(complete_reading(folder, layout, target, match))
        except InputError as error:
            errors.append(error)
        if layout.is_one_dataset and (readings or errors):
            break
    if target == LABELS:  # the one folder that holds all the images is no rival
        readings = [reading for reading in readings if count_classes(reading) > 1] or readings
    if any(reading.annotations() != readings[0].annotations() for reading in readings[1:]):
        raise _two_fit(folder, readings)
    if errors and not readings:
        raise _merge(errors)
    return next(iter(readings), None)


def read_target(folder: Folder, target: str) -> Reading | None:
    """None if no layout recognises the folder as having that target."""
    if target not in folder.cache:
        try:
            folder.cache[target] = _read_target(folder, target)
        except LayoutError as error:
            folder.cache[target] = error
    if isinstance(folder.cache[target], LayoutError):
        raise folder.cache[target]
    return folder.cache[target]


def find_readings(
    folder: Folder, targets: Sequence[str] = ANNOTATED_TARGETS
) -> tuple[list[Reading], list[LayoutError]]:
    """The complete readings for these targets, and the reasons why others are not."""
    readings, errors = [], []
    for target in targets:
        try:
            if reading := read_target(folder, target):
                readings.append(reading)
        except LayoutError as error:
            errors.append(error)
    return readings, errors


def _check_same_roles(folder: Folder, chosen: Reading, others: Sequence[Reading]) -> None:
    """A file cannot be an example in one reading, and a mask or an input in another."""
    roles = chosen.roles()
    for other in others:
        is_rival = other is not chosen and len(other.match.defects) <= len(chosen.match.defects)
        if is_rival and any(roles.get(file, role) != role for file, role in other.roles().items()):
            raise _two_fit(folder, [chosen, other])


def _read_unlabelled(folder: Folder) -> Reading:
    match = UNLABELLED.read(folder, IMAGES)
    assert match is not None
    return complete_reading(folder, UNLABELLED, IMAGES, match)


def _choose_without_target(folder: Folder) -> Reading | None:
    readings, errors = find_readings(folder)
    if errors and not readings:
        raise _merge(errors)
    options = folder.options
    asks_for_labels = (options.label_column or options.has_label_pattern) and not options.mask_pattern
    if asks_for_labels:
        return read_target(folder, LABELS)
    if not readings:
        return None
    # The one folder that holds all the images is no rival.
    readings = [each for each in readings if each.target != LABELS or count_classes(each) > 1] or readings
    chosen = next((reading for reading in readings if reading.layout.is_one_dataset), readings[0])
    if not options.mask_pattern:
        _check_same_roles(folder, chosen, readings)
    return chosen


def _choose_images(folder: Folder) -> Reading | None:
    """For a task that needs no labels. It gets them where they are beyond doubt."""
    if folder.options.target == PAIRS and (pairs := read_target(folder, PAIRS)):
        return pairs
    if folder.options.layout or folder.options.label_column or folder.options.has_label_pattern:
        return _choose_without_target(folder)
    with suppress(LayoutError):
        reading = read_target(folder, LABELS)
        if reading and not reading.match.defects:
            return reading
    return _read_unlabelled(folder)


def _choose_for_target(folder: Folder, target: str) -> Reading | None:
    chosen = read_target(folder, target)
    if chosen is None:
        readings, errors = find_readings(folder)
        if target == VALUES:
            raise LayoutError(f"in {folder.root}, {NO_VALUES}")
        if readings or (errors and target != LABELS):
            raise LayoutError(f"{folder.root} has no {target} in a layout that is known")
        if errors:
            raise _merge(errors)
    elif not (chosen.layout.states_labels or folder.options.layout or folder.options.has_label_pattern):
        _check_same_roles(folder, chosen, find_readings(folder, [MASKS])[0])
    return chosen


def _choose_anomalies(folder: Folder) -> Reading | None:
    """Labels say which images are good. None stands for a plain folder, in which all are."""
    options = folder.options
    try:
        chosen = _choose_for_target(folder, LABELS)
    except LayoutError as error:
        error.other_remedies.append(Remedy("If every image is good", {"layout": UNLABELLED.name}))
        raise
    if chosen is None:
        return None
    are_labels_implied = chosen.layout is FILE_NAMES and not (options.layout or options.has_label_pattern)
    labels = {str(row.get("label")) for row in chosen.match.rows.values()}
    if are_labels_implied and not any(is_good_name(label, options.good_class) for label in labels):
        return None  # `left_1.png` beside `right_1.png` does not say that either is a defect
    if options.mask_pattern:
        partners = find_masks(folder).partners
        for rows in chosen.splits.values():
            for image in rows.keys() & partners.keys():
                rows[image]["mask"] = partners[image][0]
    return chosen


def choose_reading(folder: Folder) -> Reading:
    """A folder in which no layout recognises anything is read as unlabelled; a task that needs labels then says so."""
    target, layout = folder.options.target, folder.options.layout
    if target is None:
        chosen = _choose_without_target(folder)
    elif target in (IMAGES, PAIRS):
        chosen = _choose_images(folder)
    elif target == ANOMALIES:
        chosen = _choose_anomalies(folder)
    else:
        chosen = _choose_for_target(folder, target)
    if chosen is None and layout not in (None, UNLABELLED.name):
        raise LayoutError(
            f"the layout {layout} does not fit {folder.root}", Remedy("To find the layout", {"layout": None})
        )
    chosen = chosen or _read_unlabelled(folder)
    if not chosen.splits:
        raise LayoutError(next(iter(chosen.match.defects), f"no image of {folder.root} is left in any split"))
    return chosen
