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
from .pixels import PixelTask, Previews, SampleRequest


class NextPixel(PixelTask):
    name = "next-pixel"
    auto_class = AutoModelForCausalLM

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        return {"id2label": classes_of(data["train"], overrides)} if overrides.get("class_conditional") else {}

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        return super().default_arguments(pretrained, num_images) | {"num_preview_images": 16}

    def callbacks(self, args: VisionTrainingArguments) -> list[TrainerCallback]:
        return [Previews(self, args)] if args.num_preview_images else []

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
        options = request.choice_options() | {"class_ids": self._class_id(request.label)}
        if request.complete:
            originals, region = self.processor(request.complete)["input_ids"], self.hidden_region(request)
            prefixes = originals[:, ~region].repeat_interleave(request.num_images or 6, dim=0)
        else:
            prefixes = torch.empty(request.num_images or 16, 0, dtype=torch.long)
        chunks = prefixes.split(request.batch_size)
        drawn = torch.cat([model.sample(len(chunk), prefix=chunk, **options) for chunk in chunks])
        if request.complete:
            return self.completion_sheet(originals, region, drawn)
        return contact_sheet(self.processor.decode(drawn))

    def _class_id(self, label: str | None) -> int | None:
        if label is None:
            return None
        if not self.config.class_conditional:
            raise ValueError("this model was not trained with class_conditional, so it takes no label")
        if label not in self.config.class_names:
            raise ValueError(f"the model has no class {label!r}, only {', '.join(self.config.class_names)}")
        return self.config.class_names.index(label)
