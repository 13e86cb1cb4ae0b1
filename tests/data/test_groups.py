import pytest
from datasets import Dataset
from datasets import Image as ImageFeature

from hf_vit_igpt.data.groups import grouped_by
from hf_vit_igpt.data.splits import GROUP


def dataset_of(paths):
    return Dataset.from_dict({"image": paths}).cast_column("image", ImageFeature())


@pytest.mark.parametrize("root", [r"C:\study7\p9", r"\\server\study7\p9", "/study7/p9", "/study7/old/../p9"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^([^/]+)/", ["p1", "p1", "p2"]),
        (r"p\d", ["p1", "p1", "p2"]),
        (r"(p\d)/(\w+)/", ["p1/left", "p1/right", "p2/left"]),
        (r"^(\w)\.png", ["a", "b", "a"]),
    ],
)
def test_a_pattern_sees_the_path_below_the_folder_with_forward_slashes(root, pattern, expected):
    paths = [f"{root.replace('old/../', '')}/{name}" for name in ("p1/left/a.png", "p1/right/b.png", "p2/left/a.png")]
    if "\\" in root:
        paths = [path.replace("/", "\\") for path in paths]
    assert grouped_by(dataset_of(paths), pattern, root, is_needed=True)[GROUP][:] == expected
