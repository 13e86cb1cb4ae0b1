"""A dataset on the Hugging Face Hub."""

import re
from contextlib import suppress
from pathlib import Path

from datasets import load_dataset
from huggingface_hub import hf_hub_download

from ...models.errors import InputError, NotFoundError
from ..label_maps import LabelMap, read_label_map
from .found import LoadedData

# The Hub once took these without an owner, and tutorials still do.
_OWNERS = {
    **dict.fromkeys(("cifar10", "cifar100"), "uoft-cs"),
    "mnist": "ylecun",
    "fashion_mnist": "zalando-datasets",
    "food101": "ethz",
    "beans": "AI-Lab-Makerere",
    "imagenet-1k": "ILSVRC",
    "svhn": "ufldl-stanford",
    "cats_vs_dogs": "microsoft",
    "cppe-5": "rishitdagli",
    "scene_parse_150": "zhoubolei",
}


def unknown_source(source: object) -> InputError:
    name = str(source).lower()
    known = next((each for each in _OWNERS if re.sub("[-_]", "", each) == re.sub("[-_]", "", name)), None)
    if known is not None:
        return NotFoundError(f"{source} is no local path; on the Hub its full name is {_OWNERS[known]}/{known}")
    return NotFoundError(f"{source} does not exist; data is a folder, shards, a Hub id (owner/name) or digits")


def _legend(name: str) -> LabelMap | None:
    with suppress(OSError):  # most have none
        label_map = read_label_map(Path(hf_hub_download(name, "id2label.json", repo_type="dataset")))
        return label_map and label_map._replace(place=f"id2label.json of {name}")
    return None


def read_hub(name: str, subset: str | None, streaming: bool, with_legend: bool) -> LoadedData:
    try:
        splits = load_dataset(name, subset, streaming=streaming)
    except (OSError, ValueError) as error:
        raise NotFoundError(f"{name} is no local path, and the Hub did not give it: {error}") from error
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
        raise InputError(
            f"{name} needs a loading script, which `datasets` no longer runs; use a copy of it in Parquet"
        ) from error
    return LoadedData(splits, "hub", f"{name} is a dataset on the Hub", _legend(name) if with_legend else None)
