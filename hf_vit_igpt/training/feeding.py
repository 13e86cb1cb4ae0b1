"""How the trainer turns raw images into its task's batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import Trainer

from ..data.augmentation import Augmentation
from ..data.columns import standardise
from ..data.loading import load_images
from ..data.rows import ImageRows
from ..data.workers import worker_context
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..tasks.task import Task, TaskData, TaskInference
from .batches import EpochSampler, StreamLoader, WeighingCollator
from .callbacks import Previews


def _holds_raw_images(dataset: Any, input_name: str) -> bool:
    is_table = isinstance(dataset, Dataset | IterableDataset)
    return is_table and not isinstance(next(iter(dataset)).get(input_name), list | Tensor)


class FeedingMixin(Trainer):
    task: Task | None
    network: Any  # a property of CheckpointsMixin
    # The task's parts, where the batches are the trainer's to make.
    task_data: TaskData | None = None
    inference: TaskInference | None = None

    def _takes_raw_images(self) -> bool:
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        given = [dataset for dataset in (self.train_dataset, *evaluated) if dataset is not None]
        has_processor = isinstance(self.processing_class, VisionImageProcessor)
        return _holds_raw_images(given[0], self.model.main_input_name) if given else has_processor

    def _adopt(self, task: Task | None) -> None:
        if task is None:
            raise InputError(f"{type(self.network).__name__} has no head to train; use a class that ends in its task")
        if not isinstance(self.processing_class, VisionImageProcessor):
            raise InputError("raw images need this package's image processor, passed as processing_class")
        known = ("loss", *task.metrics)
        chosen = (self.args.metric_for_best_model or "loss").removeprefix("eval_")
        is_ours = self.compute_metrics is None and not isinstance(self.eval_dataset, dict)
        if is_ours and "".join(chosen.partition("/")[:2]) not in known:
            raise InputError(f"metric_for_best_model={chosen} is not among this task's scores: {', '.join(known)}")
        task.check_options(self.args._task_options(), task.training_options)
        augmentation = Augmentation(**{field.name: getattr(self.args, field.name) for field in fields(Augmentation)})
        self.task_data = task.data(self.model.config, self.processing_class, augmentation)
        self.inference = task.inference(self.model.config, self.processing_class)
        self.data_collator: Any = WeighingCollator(self.task_data.collate)
        if isinstance(self.train_dataset, IterableDataset):
            self.train_dataset: Any = self.task_data.rows(
                load_images(self.train_dataset, validation_fraction=0)["train"]
            )
        self.train_dataset = self._as_rows(self.train_dataset)
        self.eval_dataset: Any = self._as_rows(self.eval_dataset)
        self.args.remove_unused_columns = False
        if self.args.num_preview_images:
            self.add_callback(Previews(self.inference))

    def _class_frequencies(self) -> Tensor:
        if self.task_data is None or self.train_dataset is None or self.train_dataset.is_stream:
            raise InputError("balanced class_weights need a stored train_dataset of raw images; or give the weights")
        return self.task_data.class_frequencies(self.train_dataset)

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _as_rows(self, dataset: Any) -> Any:
        if isinstance(dataset, dict):
            return {name: self._as_rows(split) for name, split in dataset.items()}
        if self.task_data is not None and isinstance(dataset, IterableDataset):
            raise InputError("only the training split can be a stream; load_images(streaming=True) stores the others")
        if self.task_data is None or not isinstance(dataset, Dataset):
            return dataset
        return self.task_data.rows(standardise({"only": dataset})["only"])

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        rows = self.train_dataset = self._as_rows(self.train_dataset)
        if isinstance(rows, ImageRows) and rows.is_stream:
            return StreamLoader(rows, self.data_collator, self._train_batch_size, self._data_seed, self.args)
        return super().get_train_dataloader()

    @contextmanager
    def _scoring_batches(self) -> Iterator[None]:
        """A score covers every image, and does not depend on the batches."""
        args = self.args
        given = args.dataloader_drop_last, args.per_device_eval_batch_size
        args.dataloader_drop_last = False
        args.per_device_eval_batch_size = self.inference.batch_size(given[1]) if self.inference else given[1]
        try:
            yield
        finally:
            args.dataloader_drop_last, args.per_device_eval_batch_size = given

    def get_eval_dataloader(self, eval_dataset: Any = None) -> torch.utils.data.DataLoader:
        if eval_dataset is None:
            self.eval_dataset = self._as_rows(self.eval_dataset)
        with self._scoring_batches():
            return super().get_eval_dataloader(self._as_rows(eval_dataset))

    def _get_dataloader(self, *given: Any, **named: Any) -> torch.utils.data.DataLoader:
        args, method = self.args, self.args.dataloader_multiprocessing_context
        args.dataloader_multiprocessing_context = worker_context(args.dataloader_num_workers, method)
        try:
            return super()._get_dataloader(*given, **named)
        finally:
            args.dataloader_multiprocessing_context = method

    def get_test_dataloader(self, test_dataset: Any) -> torch.utils.data.DataLoader:
        with self._scoring_batches():
            if self.task_data is not None and isinstance(test_dataset, Dataset):
                test_dataset = standardise({"only": test_dataset})["only"]
                if not self.task_data.can_score(test_dataset):
                    rows, collate = ImageRows(test_dataset), self.task_data.collate_inputs
                    loader = torch.utils.data.DataLoader(rows, self.args.eval_batch_size, collate_fn=collate)
                    return self.accelerator.prepare(loader)
            return super().get_test_dataloader(self._as_rows(test_dataset))

    def _get_train_sampler(self, train_dataset: Any = None) -> torch.utils.data.Sampler | None:
        args, rows = self.args, self.train_dataset if train_dataset is None else train_dataset
        if not isinstance(rows, ImageRows):
            return super()._get_train_sampler(train_dataset)
        total_batch_size = self._train_batch_size * (1 if self.accelerator.split_batches else args.world_size)
        batch_size = total_batch_size // args.world_size
        if self.task_data is not None and (
            own := self.task_data.sampler(rows, self._data_seed, batch_size, args.world_size)
        ):
            return own
        multiple = total_batch_size if args.world_size > 1 and not args.dataloader_drop_last else 1
        return EpochSampler(rows, self._data_seed, args.train_sampling_strategy != "sequential", multiple)
