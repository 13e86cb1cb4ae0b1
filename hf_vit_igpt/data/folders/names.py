"""The conventional names of folders, files and columns."""

import re
from collections.abc import Iterable
from functools import lru_cache


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMAGE_WORDS = word_set("image images img imgs jpeg jpg png rgb photos pictures pics")
MASK_WORDS = word_set(
    "mask masks label labels annotation annotations annot ann anno seg segs segmentation segmentations gt truth "
    "groundtruth trimap trimaps semantic"
)
LOW_RESOLUTION_WORDS = word_set("lr lrbicx lowres bicubic downsampled downscaled x2 x3 x4 x8")
DEGRADED_WORDS = LOW_RESOLUTION_WORDS | word_set(
    "input inputs lq degraded low noisy noise blur blurry blurred rain rainy hazy haze"
)
CLEAN_WORDS = word_set(
    "target targets hr highres hq gt truth groundtruth clean high sharp clear norain original reference"
)
LABEL_WORDS = word_set(
    "label labels class classes category categories target diagnosis dx disease species breed tags finding findings"
)
_CONTAINER_WORDS = IMAGE_WORDS | word_set(
    "data dataset set files all part batch chunk fold folder unlabeled unlabelled"
)
_PART_WORDS = word_set(
    "masks labels annotations segmentations gt ground truth groundtruth input inputs targets lr hr depth thumbnails "
    "eval evaluation holdout pred predict prediction predictions extra results docs assets figures preview previews "
    "samples examples spritesheet spritesheets tilesheet tilemap"
)
_SPLIT_WORD = re.compile(
    r"(train(?:ing)?(?:val|test)?|val(?:id|idation)?|dev|test(?:ing)?|query|gallery)(?:list|set|data|images)?"
)
_SPLIT_OF_PREFIX = {"tra": "train", "val": "validation", "dev": "validation", "tes": "test"}
# These have other meanings too, as in `list_eval_partition`, so they name a split only in a plain name.
_SPLIT_OF_LOOSE_WORD = {"eval": "validation", "evaluation": "validation", "holdout": "test", "heldout": "test"}
_SPLIT_OF_ABBREVIATION = {"tr": "train", "te": "test", "ts": "test"}
# Lists may name three more subsets. Each belongs to a split.
SPLIT_OF_SUBSET = {"trainval": "train", "query": "test", "gallery": "test"}


@lru_cache(4096)
def words_of(name: str) -> tuple[str, ...]:
    """`JPEGImages_v2` gives jpeg, images, v and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name)
    return tuple(re.findall(r"(?:train|val|test)(?=annot)|[^\W\d_]+|\d+", spaced.lower()))


def letter_words(name: str) -> set[str]:
    return {word for word in words_of(name) if not word.isdecimal()}


def column_key(name: str) -> str:
    """`File Name` and `file_name` are one column."""
    return re.sub(r"[\s-]+", "_", name.lower())


def has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


def is_container(name: str) -> bool:
    """Whether a folder's name says no more than that it holds images, as `JPEGImages` and `part_2` do."""
    words = letter_words(name)
    return bool(words) and (words <= _CONTAINER_WORDS or {"images", "part"} <= words)


def is_dataset_part(name: str) -> bool:
    """Whether a folder is named as a part of a dataset, such as `images` or `ground_truth`, and so is no class."""
    words = letter_words(name)
    if words in (set(), {"ground"}, {"set"}):  # these are such a name only beside another word
        return False
    return is_container(name) or words <= _PART_WORDS | IMAGE_WORDS or not words.isdisjoint(("lr", "hr", "gt"))


def _are_plain(words: Iterable[str]) -> bool:
    """Whether the other words of a split's name say only what it holds, as in `val_images_2`."""
    return all(word.isdecimal() or word in _CONTAINER_WORDS | MASK_WORDS for word in words)


@lru_cache(4096)
def parse_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split or subset that a name such as `val2017` or `train_val_list` stands for, and its other words."""
    subsets = set()
    others = []
    for word in words_of(re.sub(r"(?i)(?<=test)[-_]dev", "", name)):  # a benchmark's test-dev is a test split
        if match := _SPLIT_WORD.fullmatch(word):
            subsets.add(_SPLIT_OF_PREFIX.get(word[:3], match[1]))
            subsets.update(_SPLIT_OF_PREFIX[end] for end in ("val", "tes") if end in match[1][3:])
        else:
            others.append(word)
    loose = [word for word in others if word in _SPLIT_OF_LOOSE_WORD]
    if not subsets and len(loose) == 1 and _are_plain(set(others) - set(loose)):
        others.remove(loose[0])
        subsets.add(_SPLIT_OF_LOOSE_WORD[loose[0]])
    if subsets == {"train", "validation"}:
        return "trainval", tuple(others)
    return (subsets.pop() if len(subsets) == 1 else None), tuple(others)


def subset_named(name: str) -> str | None:
    return parse_split_name(name)[0]


def _find_abbreviated_splits(siblings: Iterable[str]) -> dict[str, str]:
    """`DUTS-TR` beside `DUTS-TE`, or `imagesTr` beside `labelsTr`, where no folder is named otherwise."""
    words = {name: words_of(name) for name in siblings}
    if not all(len(own) > 1 and own[-1] in _SPLIT_OF_ABBREVIATION for own in words.values()):
        return {}
    splits = {name: _SPLIT_OF_ABBREVIATION[own[-1]] for name, own in words.items()}
    are_plain = all(_are_plain(own[:-1]) for own in words.values())
    return splits if are_plain or len(set(splits.values())) > 1 else {}


def find_split_folders(siblings: dict[str, bool]) -> dict[str, str]:
    """The split of each of these folders that is one. A sibling's value says whether images lie directly in it."""
    if abbreviated := _find_abbreviated_splits(siblings):
        return abbreviated
    loosely_named = {name for name in siblings if letter_words(name) & _SPLIT_OF_LOOSE_WORD.keys()}
    taken = {subset_named(name) for name in siblings.keys() - loosely_named}
    splits = {}
    plain = {}
    for name in siblings:
        subset, others = parse_split_name(name)
        if name in loosely_named and subset in taken:
            continue  # `eval` beside `val` is not the validation split
        if subset and subset not in ("query", "gallery"):
            splits[name] = SPLIT_OF_SUBSET.get(subset, subset)
            if _are_plain(others):
                plain[name] = splits[name]
    if len(set(splits.values())) > 1 and 2 * len(splits) >= len(siblings):
        return splits  # `seg_train` beside `seg_test`; among many classes, `bullet_train` is none
    has_classes = any(siblings[name] and not is_dataset_part(name) for name in siblings if name not in plain)
    if len(plain) == 1 and has_classes and all(siblings[name] for name in plain):
        return {}  # `train` beside `bus`
    return plain
