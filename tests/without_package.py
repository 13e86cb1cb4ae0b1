"""Run by test_load_anywhere.py, in a process that can import neither the package nor its training libraries."""

import sys
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

for blocked in ("hf_vit_igpt", "sklearn", "datasets", "evaluate", "accelerate", "matplotlib", "peft"):
    sys.modules[blocked] = None
if Version(version("transformers")) >= Version("5.27"):  # an older AutoImageProcessor may itself need torchvision
    sys.modules["torchvision"] = None

import transformers  # noqa: E402
from safetensors.torch import save_file  # noqa: E402


def outputs_of(source, auto_class, save_again_in=None):
    model = getattr(transformers, auto_class).from_pretrained(source, trust_remote_code=True)
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=True)
    if save_again_in:
        model.save_pretrained(save_again_in)
        processor.save_pretrained(save_again_in)
    return model(**processor("photo.png", return_tensors="pt"))[0].detach().contiguous()


for index, job in enumerate(sys.argv[1:]):
    source, auto_class = job.split(":")
    found = {"first": outputs_of(source, auto_class, f"again{index}"), "again": outputs_of(f"again{index}", auto_class)}
    save_file(found | {"backbone": outputs_of(source, "AutoModel")}, Path(f"outputs{index}.safetensors"))
