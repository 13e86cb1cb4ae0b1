"""Run transformers' own tests for models on our ViT and iGPT classes.

pip install parameterized
python benchmarks/transformers_suite.py [--source CHECKOUT] [-k TEXT]

It downloads the source distribution of the installed transformers, which holds `ModelTesterMixin`. Only a git checkout
of the same version holds `GenerationTesterMixin`, so that one runs only with `--source`. The last lines count the
skipped tests by their reason.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import unittest
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

os.environ["HF_HUB_OFFLINE"] = "1"  # some of the tests would fetch kernels from the Hub

import torch
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import hf_vit_igpt as ours

PACKAGE = "transformers_tests"  # the name under which their `tests` folder is imported

# The starts of the names of tests that do not apply, each with the reason. The mixins skip others by themselves.
SKIPPED_FOR_ALL = {
    "test_model_weights_reload_no_missing_tied_weights": "it loads a file without weights, which we refuse on purpose",
}
SKIPPED_FOR_VIT = {
    "test_model_get_set_embeddings": "it expects nn.Embedding; transformers replaces it for its own ViT too",
}
SKIPPED_FOR_BACKBONE = {
    "test_retain_grad_hidden_states_attentions": "it expects a tensor, and a backbone returns a tuple of feature maps",
}
SKIPPED_FOR_BARE_IGPT = {
    "test_eager_matches_sdpa_inference": "it passes padding and bool_masked_pos, which a causal iGPT refuses",
}
SKIPPED_WITHOUT_LOSS = {
    "test_training": "a model without a head has no loss; transformers leaves its own out by name",
}


@dataclass
class ModelTester:
    """The sizes, config and inputs that the mixins ask for."""

    model_class: type
    batch_size: int = 3
    hidden_size: int = 32
    num_hidden_layers: int = 2
    num_attention_heads: int = 2
    image_size: int = 8
    patch_size: int = 2
    is_training: bool = True
    mask_length: int = 16  # of `bool_masked_pos`
    num_masks: int = 12

    @property
    def is_vit(self):
        return self.model_class.config_class is ours.PatchViTConfig

    @property
    def seq_length(self):
        if self.model_class is ours.PatchViTForMaskedImageModeling:
            return 1 + 4  # the encoder reads a quarter of the patches
        return 1 + 16 if self.is_vit else 16

    def get_config(self):
        sizes = {name: getattr(self, name) for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
        if self.is_vit:
            return ours.PatchViTConfig(
                image_size=self.image_size, patch_size=self.patch_size, decoder_hidden_size=32, **sizes
            )
        return ours.IGPTConfig(image_size=8, num_colors=99, **sizes)

    def prepare_config_and_inputs_for_common(self):
        if self.is_vit:
            return self.get_config(), {"pixel_values": torch.rand(self.batch_size, 3, 8, 8)}
        config = self.get_config()
        if not self.model_class.can_generate():  # a generator needs room for new pixels
            config.image_size = 4
        return config, {"input_ids": torch.randint(3, 99, (self.batch_size, self.seq_length))}

    def make_labels(self, inputs):
        if self.model_class.__name__.endswith("ForImageClassification"):
            return {"labels": torch.zeros(self.batch_size, dtype=torch.long)}
        if self.model_class is ours.PatchViTForSemanticSegmentation:
            return {"labels": torch.zeros(self.batch_size, 8, 8, dtype=torch.long)}
        if self.model_class is ours.IGPTForMaskedImageModeling:
            return {"labels": inputs["input_ids"], "bool_masked_pos": inputs["input_ids"] % 2 == 0}
        if self.model_class is ours.IGPTForCausalImageModeling:
            return {"labels": inputs["input_ids"]}
        return {}


def download_source(folder):
    requirement = f"transformers=={version('transformers')}"
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "transformers", requirement]
    subprocess.run([*command, "--dest", folder], check=True)
    [archive] = folder.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(folder, [member for member in files if "/tests/" in member.name], filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def import_mixins(source):
    """`ModelTesterMixin` and `GenerationTesterMixin`. An empty class stands in for each mixin that `source` lacks."""
    package = ModuleType(PACKAGE)
    package.__path__ = [str(source / "tests")]
    sys.modules[PACKAGE] = package
    optional_mixins = {"generation.test_utils": "GenerationTesterMixin", "exporters.test_export": "ExportTesterMixin"}
    for module_name, class_name in optional_mixins.items():
        if not (source / "tests" / f"{module_name.replace('.', '/')}.py").exists():
            print(f"{class_name} is not run, as {source.name} lacks it.")
            module = ModuleType(module_name)
            setattr(module, class_name, type(class_name, (), {}))
            sys.modules[f"{PACKAGE}.{module_name}"] = module
    common = importlib.import_module(f"{PACKAGE}.test_modeling_common")
    return common.ModelTesterMixin, common.GenerationTesterMixin


def make_test_case(model_class, model_mixin, generation_mixin):
    """Each class gets its own test case, because a mixin that skips one class skips those after it too."""
    tester = ModelTester(model_class)

    def prepare_for_class(self, inputs, model_class, return_labels=False):
        """The mixin knows which labels a class takes only by the names of transformers' own classes."""
        return inputs | tester.make_labels(inputs) if return_labels else dict(inputs)

    attributes = {
        "model_tester": tester,
        "all_model_classes": (model_class,),
        "test_resize_embeddings": False,  # a ViT has no vocabulary, and an iGPT's is its palette
        "_prepare_for_class": prepare_for_class,
    }
    skipped = dict(SKIPPED_FOR_ALL)
    if tester.is_vit:
        skipped |= SKIPPED_FOR_VIT
    if model_class is ours.PatchViTBackbone:
        skipped |= SKIPPED_FOR_BACKBONE
    if model_class is ours.IGPTModel:
        skipped |= SKIPPED_FOR_BARE_IGPT
    if "For" not in model_class.__name__:
        skipped |= SKIPPED_WITHOUT_LOSS
    for start, reason in skipped.items():
        for name in dir(model_mixin):
            if name.startswith(start):
                attributes[name] = unittest.skip(reason)(lambda self: None)
    mixins = (model_mixin, generation_mixin) if model_class.can_generate() else (model_mixin,)
    return type(f"{model_class.__name__}Test", (*mixins, unittest.TestCase), attributes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, help="a checkout of transformers, or its unpacked source distribution")
    parser.add_argument("-k", action="append", help="run only the tests whose names hold this text")
    options = parser.parse_args()
    # Some tests run only on the classes that this table names.
    MODEL_MAPPING_NAMES.update(patch_vit="PatchViTModel", igpt="IGPTModel")
    with tempfile.TemporaryDirectory() as scratch:
        mixins = import_mixins(options.source or download_source(Path(scratch)))
        loader = unittest.TestLoader()
        if options.k:
            loader.testNamePatterns = [f"*{text}*" for text in options.k]
        suite = unittest.TestSuite()
        for model_class in (*ours.PatchViTConfig.model_classes(), *ours.IGPTConfig.model_classes()):
            suite.addTests(loader.loadTestsFromTestCase(make_test_case(model_class, *mixins)))
        result = unittest.TextTestRunner(buffer=True).run(suite)
    reasons = [re.sub(r"<class .*>|(PatchViT|IGPT)\w+", "the model", reason) for _, reason in result.skipped]
    for reason, count in Counter(reasons).most_common():
        print(f"{count:4} skipped: {reason}")
    return int(not result.wasSuccessful())


if __name__ == "__main__":
    sys.exit(main())
