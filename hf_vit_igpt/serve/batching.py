"""One thread owns the model. Images that wait for it at the same time share a forward pass."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Lock
from typing import Any, TypeVar

from ..api.predictor import Predictor
from ..tasks.base.results import Failure, Result
from .limits import Refusal

T = TypeVar("T")


@dataclass(eq=False, kw_only=True)
class _Job:
    image: bytes
    options: dict[str, Any]
    future: Future[Result]


class Batcher:
    def __init__(self, predictor: Predictor, max_queue: int) -> None:
        self.predictor = predictor
        self.max_queue = max_queue
        self._worker = ThreadPoolExecutor(1)
        self._lock = Lock()  # guards `_waiting`
        self._waiting: list[_Job] = []

    def submit(self, image: bytes, options: dict[str, Any]) -> Future[Result]:
        job = _Job(image=image, options=options, future=Future())
        with self._lock:
            if len(self._waiting) >= self.max_queue:
                raise Refusal(503, f"the queue of {self.max_queue} images is full; try again", {"Retry-After": "1"})
            self._waiting.append(job)
        self._worker.submit(self._run_batch)
        return job.future

    def call(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Run other work with the model in its thread, between two batches."""
        return self._worker.submit(function, *arguments, **options).result()

    def close(self) -> None:
        """Drop the work that has not begun."""
        self._worker.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            for job in self._waiting:
                job.future.cancel()

    def _run_batch(self) -> None:
        """Predict the oldest waiting image, together with those that have the same options."""
        with self._lock:
            if not self._waiting:  # an earlier batch took this call's image
                return
            options = self._waiting[0].options
            batch = [job for job in self._waiting if job.options == options][: self.predictor.batch_size]
            self._waiting = [job for job in self._waiting if job not in batch]
        wanted = [job for job in batch if job.future.set_running_or_notify_cancel()]
        if wanted:
            self._predict(wanted)

    def _predict(self, jobs: list[_Job]) -> None:
        try:
            results = self.predictor.stream([job.image for job in jobs], **jobs[0].options)
            for job, result in zip(jobs, results, strict=True):
                result.path = None  # a client's name for its file is no path on this machine
                if isinstance(result, Failure):
                    job.future.set_exception(result.error)
                else:
                    job.future.set_result(result)
        except Exception as error:
            unanswered = [job for job in jobs if not job.future.done()]
            if len(unanswered) == 1:
                unanswered[0].future.set_exception(error)
                return
            for job in unanswered:  # one by one, so that one image's fault does not fail the others
                self._predict([job])
