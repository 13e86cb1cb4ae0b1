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


def _choose(folder: Folder, readings: list[Reading], errors: Sequence[InputError]) -> Reading | None:
    """The first reading, unless another contradicts it. Labels that are only implied give way to any doubt."""
    readings = [reading for reading in readings if not reading.has_one_class] or readings
    if errors and not any(reading.layout.states_labels for reading in readings):
        raise _merge(errors)
    if not readings:
        return None
    chosen = next((reading for reading in readings if reading.layout.is_one_dataset), readings[0])
    if rivals := [other for other in readings if other is not chosen and other.contradicts(chosen)]:
        raise _two_fit(folder, [chosen, *rivals])
    return chosen


def _read_target(folder: Folder, target: str) -> Reading | None:
    readings: list[Reading] = []
    errors: list[InputError] = []
    for layout in _candidate_layouts(folder, target):
        if layout.is_derived and (readings or errors):
            continue
        try:
            if match := layout.read(folder, target):
                readings.append(complete_reading(folder, layout, target, match))
        except InputError as error:
            errors.append(error)
        if layout.is_one_dataset and (readings or errors):
            break
    return _choose(folder, readings, errors)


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


def _choose_without_target(folder: Folder) -> Reading | None:
    options = folder.options
    if options.mask_pattern:
        return _choose(folder, *find_readings(folder, (BOXES, MASKS)))
    if options.label_column or options.has_label_pattern:
        return read_target(folder, LABELS)
    return _choose(folder, *find_readings(folder))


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
    return None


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
    elif not (chosen.layout.states_labels or folder.options.names_layout):  # a class may be the masks of another
        _choose(folder, [chosen, *find_readings(folder, [MASKS])[0]], [])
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
    if chosen is None:
        match = UNLABELLED.read(folder, IMAGES)
        assert match is not None
        chosen = complete_reading(folder, UNLABELLED, IMAGES, match)
    if not chosen.splits:
        raise LayoutError(next(iter(chosen.match.defects), f"no image of {folder.root} is left in any split"))
    return chosen
