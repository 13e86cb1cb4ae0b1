"""One thread owns the model. Images that wait for it at the same time share a pass."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, NamedTuple

from ..api.predictor import Predictor
from ..tasks.base.results import Failure
from .uploads import Refusal


class _Job(NamedTuple):
    image: bytes
    options: dict[str, Any]
    answer: Future


class Batcher:
    def __init__(self, predictor: Predictor, max_queue: int) -> None:
        self.predictor, self.max_queue = predictor, max_queue
        self._worker, self._lock = ThreadPoolExecutor(1), Lock()
        self._waiting: list[_Job] = []

    def check_room(self) -> None:
        if len(self._waiting) >= self.max_queue:
            raise Refusal(503, f"the queue of {self.max_queue} images is full; try again", Retry_After="1")

    def submit(self, image: bytes, options: dict[str, Any]) -> Future:
        """The future holds a `Result`."""
        with self._lock:
            self.check_room()
            self._waiting.append(job := _Job(image, options, Future()))
        self._worker.submit(self._run_batch)
        return job.answer

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Other work with the model, between two batches."""
        return self._worker.submit(function, *arguments, **options).result()

    def _run_batch(self) -> None:
        with self._lock:
            jobs = [job for job in self._waiting if job.options == self._waiting[0].options]
            jobs = jobs[: self.predictor.batch_size]
            self._waiting = [job for job in self._waiting if not any(job is each for each in jobs)]
        if jobs := [job for job in jobs if job.answer.set_running_or_notify_cancel()]:
            self._answer(jobs)

    def _answer(self, jobs: list[_Job]) -> None:
        try:
            for job, result in zip(
                jobs, self.predictor.stream([job.image for job in jobs], **jobs[0].options), strict=True
            ):
                result.path = None  # a client's name for its file is no path on this machine
                if isinstance(result, Failure):
                    job.answer.set_exception(result.error)
                else:
                    job.answer.set_result(result)
        except Exception as error:
            left = [job for job in jobs if not job.answer.done()]
            if len(left) > 1:  # one image's fault must not fail the others
                for job in left:
                    self._answer([job])
                return
            for job in left:
                job.answer.set_exception(error)
