"""The `next-pixel` task: iGPT's autoregressive objective."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from PIL import Image
from torch import Tensor
from transformers import AutoModelForCausalLM, TrainerCallback

from ..data.labels import is_multi_label
from ..data.rows import Example, ImageRows
from ..plots.sheets import contact_sheet
from ..training.arguments import VisionTrainingArguments
from .classes import classes_of, labelled_rows
from .drawing import Previews, SampleRequest
from .pixels import PixelTask

_MOST_COLUMNS = 20

_USAGE = """
from transformers import AutoImageProcessor, AutoModelForCausalLM

SOURCE
processor = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(name, revision=revision, trust_remote_code=True)
processor.decode(model.sample())[0].save("sample.png")
"""


class NextPixel(PixelTask):
    name = "next-pixel"
    auto_class = AutoModelForCausalLM
    hub_task, usage = "unconditional-image-generation", _USAGE

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        return {"id2label": classes_of(data["train"], overrides)} if overrides.get("class_conditional") else {}

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        return super().default_arguments(pretrained, num_images) | {"num_preview_images": 16}

    def callbacks(self, args: VisionTrainingArguments) -> list[TrainerCallback]:
        return [Previews(self, args)] if args.num_preview_images else []

    def illustrate(self, model: Any, folder: Path) -> None:
        self.draw(model, SampleRequest()).save(folder / "samples.png")

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.config.class_conditional or "label" not in dataset.features:
            return ImageRows(dataset)
        if is_multi_label(dataset):
            raise ValueError("class_conditional needs one label for each image, not a list")
        return labelled_rows(dataset, self.config)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        tokens = self.tokens(examples)
        batch = {"input_ids": tokens, "labels": tokens}
        # Scores leave the class out, so that they are likelihoods of the image alone, as other models' are.
        if examples[0].training and examples[0].label is not None:
            batch["class_ids"] = torch.tensor([example.label for example in examples])
        return batch

    def predict(self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path]) -> list[dict[str, Any]]:
        tokens = self.inputs(model, pictures)["input_ids"]
        nats, counts = self.summarise(model(tokens).logits, {"labels": tokens})
        return self.likelihood_records(nats / counts)

    def draw(self, model: Any, request: SampleRequest) -> Image.Image:
        if request.mask is not None:
            raise ValueError("a next-pixel model can only continue downwards; filling a mask needs a masked-pixel one")
        if request.complete:
            originals = self.processor(request.complete)["input_ids"]
            region = self.processor.region(request.keep, request.mask)
            prefixes = originals[:, ~region].repeat_interleave(request.num_images or 6, dim=0)
        else:
            prefixes = torch.empty(request.num_images or 16, 0, dtype=torch.long)
        class_ids, options, parts = self._class_ids(request, len(prefixes)), request.choice_options(), []
        for chunk in torch.arange(len(prefixes)).split(request.batch_size):
            classes = None if class_ids is None else class_ids[chunk]
            parts.append(model.sample(len(chunk), prefix=prefixes[chunk], class_ids=classes, **options))
        if request.complete:
            return self.completion_sheet(originals, region, torch.cat(parts))
        by_class = class_ids is not None and request.label is None and self.config.num_labels <= _MOST_COLUMNS
        return contact_sheet(self.processor.decode(torch.cat(parts)), self.config.num_labels if by_class else None)

    def _class_ids(self, request: SampleRequest, num_images: int) -> Tensor | None:
        """The class asked for. Without one, new pictures take the classes in turn, and completions take none."""
        label = request.label
        if label is None:
            in_turn = self.config.class_conditional and not request.complete
            return torch.arange(num_images) % self.config.num_labels if in_turn else None
        if not self.config.class_conditional:
            raise ValueError("this model was not trained with class_conditional, so it takes no label")
        if label not in self.config.class_names:
            raise ValueError(f"the model has no class {label!r}, only {', '.join(self.config.class_names)}")
        return torch.full((num_images,), self.config.class_names.index(label))
