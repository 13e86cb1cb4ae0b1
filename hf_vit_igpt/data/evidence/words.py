"""The words that people put in the names of folders, files and columns."""

import re
from functools import lru_cache


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMAGE = _set("image images img imgs jpeg jpg png rgb")
# A folder with only such words in its name holds images, and is no class.
CONTAINER = IMAGE | _set("photos pictures pics data dataset set files all part batch chunk folder unlabeled unlabelled")
MASK = _set(
    "mask masks label labels annotation annotations annot ann anno seg segs segmentation segmentations gt truth "
    "groundtruth trimap trimaps semantic"
)
# Beside masks of classes, these mark masks of something else.
OTHER_MASK = _set("instance instances object objects panoptic color colour vis visualization overlay preview")
LOW_RESOLUTION = _set("lr lowres bicubic downsampled downscaled x2 x3 x4 x8")
DEGRADED = LOW_RESOLUTION | _set(
    "input inputs lq degraded low noisy noise blur blurry blurred rain rainy hazy haze dark"
)
CLEAN = _set(
    "target targets hr highres hq gt truth groundtruth clean high sharp clear norain bright original reference"
)
# A folder named so, whose files have the names of another's, plays a part in a pair.
PART = IMAGE | LOW_RESOLUTION | _set("input inputs target targets hr lq hq gt groundtruth depth thermal thumbnails")
FILE = IMAGE | _set("file filename filepath path id name photo picture fname")
LABEL = _set("label labels class classes category categories target diagnosis dx disease species breed tags choice")
# Columns that describe a file, and are never its class.
FILE_FACT = _set("width height size bytes format mode md5 sha hash url date time timestamp license licence fold index")


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """`JPEGImages_X2` gives jpeg, images and x2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name).lower()
    joined = re.sub(r"\b(low|high|no)[ _-](?=res|rain)(res|rain)[a-z]*", r"\1\2", spaced.replace("_", " "))
    return tuple(re.findall(r"x\d(?!\d)|[^\W\d_]+?(?=x\d(?!\d))|[^\W\d_]+|\d+", joined))


def is_container(name: str) -> bool:
    letters = {word for word in words(name) if not word.isdecimal()}
    return bool(letters) and (letters <= CONTAINER or {"images", "part"} <= letters)


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
