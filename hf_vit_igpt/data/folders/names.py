"""The conventional names of folders, files and columns."""

import re
import unicodedata
from functools import lru_cache


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMAGE_WORDS = word_set("image images img imgs jpeg jpg png rgb photos pictures pics")
# No class is called so, whereas one may be called `mask` or `label`.
PLAIN_MASK_WORDS = word_set("masks labels annotations segmentations gt gts groundtruth groundtruths trimaps")
MASK_WORDS = PLAIN_MASK_WORDS | word_set(
    "mask label annotation annot ann anno seg segs segmentation truth trimap semantic gtfine labelids"
)
LOW_RESOLUTION_WORDS = word_set("lr lrbicx lowres bicubic downsampled downscaled x2 x3 x4 x8")
DEGRADED_WORDS = LOW_RESOLUTION_WORDS | word_set(
    "input inputs lq degraded low noisy noise blur blurry blurred rain rainy hazy haze foggy "
    "raw dirty corrupted distorted gray grey shadow"
)
CLEAN_WORDS = word_set(
    "target targets hr highres hq gt truth groundtruth clean cleaned high sharp clear norain original reference "
    "normal color colour"
)
LABEL_WORDS = word_set(
    "label labels class classes category categories target diagnosis dx disease species breed tags finding findings"
)
CONTAINER_WORDS = IMAGE_WORDS | word_set(
    "data dataset dir set files all part batch chunk fold folder unlabeled unlabelled"
)
_PART_WORDS = PLAIN_MASK_WORDS | word_set(
    "ground truth input inputs targets lr hr depth thumbnails eval evaluation holdout pred predict prediction "
    "predictions extra results docs assets figures preview previews samples examples spritesheet "
    "spritesheets tilesheet tilemap"
)


@lru_cache(4096)
def words_of(name: str) -> tuple[str, ...]:
    """`JPEGImages_v2` gives jpeg, images, v and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", unicodedata.normalize("NFC", name))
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
    return bool(words) and (words <= CONTAINER_WORDS or {"images", "part"} <= words)


def is_dataset_part(name: str) -> bool:
    """Whether a folder is named as a part of a dataset, such as `images` or `ground_truth`, and so is no class."""
    words = letter_words(name)
    if words in (set(), {"ground"}, {"set"}):  # these are such a name only beside another word
        return False
    return is_container(name) or words <= _PART_WORDS | IMAGE_WORDS or not words.isdisjoint(("lr", "hr", "gt"))
