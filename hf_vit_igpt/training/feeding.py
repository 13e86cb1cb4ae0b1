"""How the trainer finds a model's task, and turns raw images into that task's batches."""

from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import Trainer

from ..data.columns import standardise
from ..data.loading import load_images
from ..data.rows import ImageRows
from ..models.base_processor import VisionImageProcessor
from .batches import EpochSampler, StreamLoader, WeighingCollator
from .task import Task, task_of


def _holds_raw_images(dataset: Any, input_name: str) -> bool:
    is_table = isinstance(dataset, Dataset | IterableDataset)
    return is_table and not isinstance(next(iter(dataset)).get(input_name), list | Tensor)


class FeedingMixin(Trainer):
    task: Task | None
    network: Any

    def _find_task(self) -> Task | None:
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        given = [dataset for dataset in (self.train_dataset, *evaluated) if dataset is not None]
        has_processor = isinstance(self.processing_class, VisionImageProcessor)
        if not (_holds_raw_images(given[0], self.model.main_input_name) if given else has_processor):
            return None
        task_class = task_of(type(self.network))
        if task_class is None:
            raise ValueError(f"{type(self.network).__name__} has no head to train; use a class that ends in its task")
        if not has_processor:
            raise ValueError("raw images need this package's image processor, passed as processing_class")
        return task_class(self.model.config, self.processing_class)

    def _adopt(self, task: Task) -> None:
        task.configure(self.args)
        known = ("loss", task.main_metric, *task.other_metrics)
        chosen = (self.args.metric_for_best_model or "loss").removeprefix("eval_")
        is_ours = self.compute_metrics is None and not isinstance(self.eval_dataset, dict)
        if is_ours and "".join(chosen.partition("/")[:2]) not in known:
            raise ValueError(f"metric_for_best_model={chosen} is not among this task's scores: {', '.join(known)}")
        self.data_collator: Any = WeighingCollator(task.collate)
        if isinstance(self.train_dataset, IterableDataset):
            self.train_dataset: Any = task.rows(load_images(self.train_dataset, validation_share=0)["train"])
        self.train_dataset = self._as_rows(self.train_dataset)
        self.eval_dataset: Any = self._as_rows(self.eval_dataset)
        self.args.remove_unused_columns = False
        for callback in task.callbacks(self.args):
            self.add_callback(callback)

    def _class_frequencies(self) -> Tensor:
        if self.task is None or self.train_dataset is None or self.train_dataset.is_stream:
            raise ValueError("balanced class_weights need a stored train_dataset of raw images; or give the weights")
        return self.task.class_frequencies(self.train_dataset)

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _as_rows(self, dataset: Any) -> Any:
        if isinstance(dataset, dict):
            return {name: self._as_rows(split) for name, split in dataset.items()}
        if self.task is not None and isinstance(dataset, IterableDataset):
            raise ValueError("only the training split can be a stream; load_images(streaming=True) stores the others")
        if self.task is None or not isinstance(dataset, Dataset):
            return dataset
        return self.task.rows(standardise({"only": dataset})["only"])

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> torch.utils.data.DataLoader:
        if isinstance(dataset, ImageRows) and dataset.is_stream:
            return StreamLoader(dataset, self.data_collator, self._train_batch_size, self._data_seed, self.args)
        drop_last = self.args.dataloader_drop_last
        self.args.dataloader_drop_last = drop_last and kwargs.get("is_training", False)  # a score covers every image
        try:
            return super()._get_dataloader(self._as_rows(dataset), *args, **kwargs)
        finally:
            self.args.dataloader_drop_last = drop_last

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> torch.utils.data.DataLoader:
        if not isinstance(dataloader, StreamLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def get_test_dataloader(self, test_dataset: Any) -> torch.utils.data.DataLoader:
        if self.task is None or not isinstance(test_dataset, Dataset):
            return super().get_test_dataloader(test_dataset)
        standard = standardise({"only": test_dataset})["only"]
        if self.task.can_score(standard):
            return super().get_test_dataloader(standard)
        loader = torch.utils.data.DataLoader(
            ImageRows(standard), self.args.eval_batch_size, collate_fn=self.task.collate_inputs
        )
        return self.accelerator.prepare(loader)

    def _get_train_sampler(self, train_dataset: Any = None) -> torch.utils.data.Sampler | None:
        args, rows = self.args, self.train_dataset if train_dataset is None else train_dataset
        if not isinstance(rows, ImageRows):
            return super()._get_train_sampler(train_dataset)
        total_batch_size = self._train_batch_size * (1 if self.accelerator.split_batches else args.world_size)
        batch_size = total_batch_size // args.world_size
        if self.task is not None and (own := self.task.sampler(rows, self._data_seed, batch_size, args.world_size)):
            return own
        multiple = total_batch_size if args.world_size > 1 and not args.dataloader_drop_last else 1
        return EpochSampler(rows, self._data_seed, args.train_sampling_strategy != "sequential", multiple)
