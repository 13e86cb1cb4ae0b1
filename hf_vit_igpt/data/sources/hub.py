"""A dataset on the Hugging Face Hub."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import datasets
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import httpx

from ...hardware import ensure_writable_hub_cache, writable_folder
from ...hub_errors import explain_hub_errors
from ...models.errors import InputError, NotFoundError
from ..label_maps import LabelMap, read_label_map
from .found import LoadedData

_LABEL_MAP_NAME = "id2label.json"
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
    """The error for data that is neither a path nor a Hub id."""
    for name, owner in _OWNERS.items():
        if _normalise_name(name) == _normalise_name(str(source)):
            return NotFoundError(f"{source} is no local path; on the Hub its full name is {owner}/{name}")
    return NotFoundError(f"{source} does not exist; data is a folder, shards, a Hub id (owner/name) or digits")


def _normalise_name(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def read_hub(name: str, subset: str | None, streaming: bool, with_label_map: bool) -> LoadedData:
    """`with_label_map` also reads the repository's `id2label.json`, the label map of its masks."""
    ensure_writable_hub_cache()
    cache_dir = str(writable_folder(datasets.config.HF_DATASETS_CACHE))
    try:
        splits = datasets.load_dataset(name, subset, streaming=streaming, cache_dir=cache_dir)
    except (OSError, ValueError, httpx.HTTPError) as error:
        _check_access(name)
        raise NotFoundError(f"{name} is no local path, and the Hub did not give it: {error}") from error
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
        raise InputError(
            f"{name} needs a loading script, which `datasets` no longer runs; use a copy of it in Parquet"
        ) from error
    label_map = _download_label_map(name) if with_label_map else None
    return LoadedData(splits, "hub", f"{name} is a dataset on the Hub", label_map)


def _check_access(name: str) -> None:
    """Raise the Hub's own reason for refusing a dataset, if it has one. `datasets` drops that from its errors.

    The file that is asked for need not exist. It is not the card, which anyone may read even in a gated repository.
    """
    with explain_hub_errors(name, "dataset"), suppress(RemoteEntryNotFoundError):
        get_hf_file_metadata(hf_hub_url(name, _LABEL_MAP_NAME, repo_type="dataset"))


def _download_label_map(name: str) -> LabelMap | None:
    try:
        file = hf_hub_download(name, _LABEL_MAP_NAME, repo_type="dataset")
    except OSError:  # most datasets have none
        return None
    label_map = read_label_map(Path(file))
    if label_map is None:
        return None
    return replace(label_map, place=f"{_LABEL_MAP_NAME} of {name}")
