"""How the trainer turns raw images into its task's batches."""

from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any

from datasets import Dataset, IterableDataset
from torch import Tensor
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer

from ..data.augmentation import Augmentation
from ..data.columns import standardise
from ..data.loading import load_images
from ..data.rows import ImageRows
from ..data.workers import worker_context
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..tasks.base.data import TaskData
from ..tasks.base.inference import TaskInference
from ..tasks.base.task import Task
from .batches import EpochSampler, StreamLoader, WeightedCollator
from .lora import unwrap_lora
from .overrides import override_attributes


def _holds_raw_images(dataset: object, model_input_name: str) -> bool:
    if not isinstance(dataset, Dataset | IterableDataset):
        return False
    has_transform = isinstance(dataset, Dataset) and dataset.format["type"] == "custom"
    if not has_transform and dataset.features is not None and model_input_name not in dataset.features:
        return True  # reading a row would decode it with Pillow, which cannot open every TIFF file
    first_row = next(iter(dataset))
    return not isinstance(first_row.get(model_input_name), list | Tensor)


def _standardise_columns(dataset: Dataset) -> Dataset:
    return standardise({"only": dataset})["only"]


class FeedingMixin(Trainer):
    task: Task | None
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    # Both stay None if the user supplies the batches.
    task_data: TaskData | None = None
    inference: TaskInference | None = None

    @property
    def network(self) -> VisionPreTrainedModel:
        """The model, without its LoRA wrapper if it has one."""
        return unwrap_lora(self.model)

    def _has_raw_images(self) -> bool:
        eval_datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for dataset in (self.train_dataset, *eval_datasets):
            if dataset is not None:
                return _holds_raw_images(dataset, self.model.main_input_name)
        return isinstance(self.processing_class, VisionImageProcessor)

    def _set_up_task(self) -> None:
        """Take the collator and the metric from the task, and wrap the datasets in `ImageRows`."""
        task = self.task
        if task is None:
            raise InputError(f"{type(self.network).__name__} has no head to train; use a class that ends in its task")
        if not isinstance(self.processing_class, VisionImageProcessor):
            raise InputError("raw images need this package's image processor, passed as processing_class")
        self._check_metric_for_best_model(task)
        task.check_options(self.args.enabled_task_options(), task.training_arguments)

        augmentation = Augmentation(**{field.name: getattr(self.args, field.name) for field in fields(Augmentation)})
        self.task_data = task.data(self.model.config, self.processing_class, augmentation)
        self.inference = task.inference(self.model.config, self.processing_class)
        self.data_collator = WeightedCollator(self.task_data.collate)
        if isinstance(self.train_dataset, ImageRows):  # those of an earlier model from `model_init`
            self.train_dataset = self.task_data.rows(self.train_dataset.source)
        elif isinstance(self.train_dataset, IterableDataset):
            stream = load_images(self.train_dataset, validation_fraction=0)["train"]
            self.train_dataset = self.task_data.rows(stream)
        else:
            self.train_dataset = self._as_rows(self.train_dataset)
        self.eval_dataset = self._as_rows(self.eval_dataset)
        self.args.remove_unused_columns = False

    def _check_metric_for_best_model(self, task: Task) -> None:
        if self.compute_metrics is not None or isinstance(self.eval_dataset, dict):  # the scores have other names
            return
        known = ("loss", *task.metrics)
        chosen = (self.args.metric_for_best_model or "loss").removeprefix("eval_")
        name, slash, _class_name = chosen.partition("/")  # a task lists its per-class scores as "iou/"
        if name + slash not in known:
            raise InputError(f"metric_for_best_model={chosen} is not among this task's scores: {', '.join(known)}")

    def _check_no_augmentation(self) -> None:
        for field in fields(Augmentation):
            if getattr(self.args, field.name) != field.default:
                raise InputError(
                    f"{field.name} needs raw images, an image processor as processing_class, and no collator"
                )

    def _class_frequencies(self) -> Tensor:
        if self.task_data is None or self.train_dataset is None or self.train_dataset.is_stream:
            raise InputError("balanced class_weights need a stored train_dataset of raw images; or give the weights")
        return self.task_data.class_frequencies(self.train_dataset)

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _as_rows(self, dataset: Any) -> Any:
        """Wrap a dataset of raw images, or a dict of them, in `ImageRows`. Anything else is returned as it is."""
        if isinstance(dataset, dict):
            return {name: self._as_rows(split) for name, split in dataset.items()}
        if self.task_data is None:
            return dataset
        if isinstance(dataset, IterableDataset):
            raise InputError("only the training split can be a stream; load_images(streaming=True) stores the others")
        if isinstance(dataset, Dataset):
            return self.task_data.rows(_standardise_columns(dataset))
        return dataset

    def get_train_dataloader(self) -> DataLoader:
        self.train_dataset = self._as_rows(self.train_dataset)
        rows = self.train_dataset
        if isinstance(rows, ImageRows) and rows.is_stream:
            return StreamLoader(rows, self.data_collator, self._train_batch_size, self._data_seed, self.args)
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if eval_dataset is None:
            self.eval_dataset = self._as_rows(self.eval_dataset)
        with self._batching_for_scores():
            return super().get_eval_dataloader(self._as_rows(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        with self._batching_for_scores():
            if self.task_data is not None and isinstance(test_dataset, Dataset):
                test_dataset = _standardise_columns(test_dataset)
                if not self.task_data.can_score(test_dataset):  # no labels
                    loader = DataLoader(
                        ImageRows(test_dataset), self.args.eval_batch_size, collate_fn=self.task_data.collate_inputs
                    )
                    return self.accelerator.prepare(loader)
            return super().get_test_dataloader(self._as_rows(test_dataset))

    def _batching_for_scores(self) -> AbstractContextManager:
        """A score must cover every image, and must not depend on which images share a batch."""
        batch_size = self.args.per_device_eval_batch_size
        if self.inference is not None:
            batch_size = self.inference.batch_size(batch_size)
        return override_attributes(self.args, dataloader_drop_last=False, per_device_eval_batch_size=batch_size)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader:
        # The context cannot stay in the arguments, which Trainer pickles.
        context = worker_context(self.args.dataloader_num_workers, self.args.dataloader_multiprocessing_context)
        with override_attributes(self.args, dataloader_multiprocessing_context=context):
            return super()._get_dataloader(*args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler | None:
        rows = self.train_dataset if train_dataset is None else train_dataset
        if not isinstance(rows, ImageRows):
            return super()._get_train_sampler(train_dataset)
        num_processes = self.args.world_size
        total_batch_size = self._train_batch_size
        if not self.accelerator.split_batches:
            total_batch_size *= num_processes
        if self.task_data is not None:
            sampler = self.task_data.sampler(rows, self._data_seed, total_batch_size // num_processes, num_processes)
            if sampler is not None:
                return sampler
        pads_last_batch = num_processes > 1 and not self.args.dataloader_drop_last
        return EpochSampler(
            rows,
            self._data_seed,
            shuffle=self.args.train_sampling_strategy != "sequential",
            pad_to_multiple_of=total_batch_size if pads_last_batch else 1,
        )
