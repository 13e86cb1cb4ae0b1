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

# A generator that was saved again as a bare backbone still has the code of its family's other heads.
generator = next(job.split(":")[0] for job in sys.argv[1:] if job.endswith("AutoModelForCausalLM"))
transformers.AutoModel.from_pretrained(generator, trust_remote_code=True).save_pretrained("bare")
classifier = transformers.AutoModelForImageClassification.from_pretrained("bare", trust_remote_code=True, num_labels=7)
assert classifier.classifier.out_features == 7
