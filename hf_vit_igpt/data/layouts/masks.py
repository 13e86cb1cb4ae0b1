"""Each image has a mask of its name, up to a suffix, in another folder or beside it."""

import logging
from collections import Counter
from pathlib import Path

from ...models.errors import InputError
from ..evidence.folder import Folder, exclude_flag
from ..evidence.twins import Kind, twins_in
from ..evidence.words import OTHER_MASK
from ..label_maps import legend_in
from ..labels import format_list
from .layout import MASKS, Fit, Layout, Reading, by_split, warn_of_left_out

logger = logging.getLogger(__name__)

_MAX_SPLITS = 3


def paired(folder: Folder, kinds: list[Kind], column: str, twin_name: str) -> Reading:
    """A split may lack its twins as a whole. Within one, an image or a twin that is alone is an error."""
    twins: dict[Path, Path] = {}
    for image, twin in (pair for kind in kinds for pair in kind.pairs):
        if twins.setdefault(image, twin) != twin:
            first, *others = (kind.pattern for kind in kinds)
            advice = f"To use {first}, pass {exclude_flag(*others)}" if others else "Keep one, or --exclude the rest"
            raise InputError(f"both {twins[image]} and {twin} could be the {twin_name} of {image}. {advice}")
    homes, taken = {image.parent for image in twins}, set(twins.values())
    unfit = twins_in(folder).low_resolution if column == "degraded" else ()
    photos = [file for file in twins_in(folder).photos if file not in taken and file not in unfit]
    has_twins = {folder.split_of(image) for image in twins}
    inside = [file for file in photos if file.parent in homes or folder.split_of(file) not in {None, *has_twins}]
    warn_of_left_out(f"Images in folders that have no {twin_name}s", sorted(set(photos).difference(inside)))
    splits = by_split(folder, {file: {column: twins[file]} if file in twins else {} for file in inside}, list(twins))
    tops = {folder.parts(image)[0] for image in twins if folder.parts(image)[2:]}
    if list(splits) == ["train"] and 1 < len(tops) <= _MAX_SPLITS:
        logger.warning(
            f"The folders {format_list(sorted(tops))} are all read as training data; name one test to hold it out."
        )
    lone = [file for rows in splits.values() if any(rows.values()) for file, row in rows.items() if not row]
    excluded = [file for file in folder.unexcluded if file not in folder.kept] or folder.options.exclude
    orphans = [] if excluded else [file for kind in kinds for file in kind.orphans]
    if (lone or orphans) and not folder.options.skip_bad_images:
        stems = Counter(file.with_suffix("") for file in inside)
        if lone and stems[lone[0].with_suffix("")] > 1:
            raise InputError(f"{lone[0]} and another file differ only in their extension, so they cannot be paired")
        raise InputError(
            f"{(lone or orphans)[0]} has no {twin_name if lone else 'image'} of the same name "
            f"({len(lone) + len(orphans)} unpaired). To go on without such files, pass --skip_bad_images"
        )
    warn_of_left_out("Unpaired files", lone + orphans)
    alone = set(lone)
    return Reading({name: {file: rows[file] for file in rows if file not in alone} for name, rows in splits.items()})


def _kinds(folder: Folder) -> list[Kind]:
    kinds = twins_in(folder).masks
    plain = [kind for kind in kinds if kind.pattern.lower() == "masks"]
    if plain and all("images" in map(str.lower, image.parts) for image, _ in plain[0].pairs):
        return plain  # images/ beside masks/ leaves no doubt
    return [kind for kind in kinds if not kind.words & OTHER_MASK] or kinds


def fit(folder: Folder) -> Fit | None:
    if not (kinds := _kinds(folder)):
        return None
    image, mask = map(folder.relative, kinds[0].pairs[0])
    return Fit(f"{mask} is the mask of {image}", (MASKS,))


def read(folder: Folder, target: str) -> Reading:
    return paired(folder, _kinds(folder), "mask", "mask")._replace(label_map=legend_in(folder))


MASK_FILES = Layout("masks", fit, read)
