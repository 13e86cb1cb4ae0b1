"""How the trainer scores a task: batch by batch, so that it never holds the logits of a whole split."""

from typing import Any

from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from ..models.errors import InputError
from ..models.losses import IGNORED
from ..tasks.base.data import REFERENCES, Batch
from ..tasks.base.scoring import Scorer, Summary
from .checkpoints import CheckpointsMixin
from .sharing import split_scores


class EvaluationMixin(CheckpointsMixin):
    # The scores of the weights that the model holds now, by split, for the model card.
    scores_since_training: dict[str, dict[str, Any]]
    _scorer: Scorer | None = None
    _is_predicting = False  # `predict` returns the logits, and `evaluate` lets go of them

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        self._is_predicting = description == "Prediction"
        self._scorer = None
        if self.inference is not None and self._uses_task_metric(dataloader.dataset):
            if not self.args.prediction_loss_only:
                self._scorer = Scorer(self.inference, self._gather_summary)
            kwargs["prediction_loss_only"] = None  # Trainer sets it whenever there is no `compute_metrics`
        with self._use_ema_weights():
            output = super().evaluation_loop(dataloader, description, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._scorer is not None:
            for name, value in self._scorer.compute().items():
                output.metrics[f"{metric_key_prefix}_{name}"] = value

        scores = split_scores(output.metrics, metric_key_prefix)
        if self.is_in_train and self._scorer is not None and dataloader.dataset is self.eval_dataset:
            self._check_has_best_metric(output.metrics)
        if scores and not self.is_in_train and not self._is_predicting:
            split = "validation" if dataloader.dataset is self.eval_dataset else metric_key_prefix
            self.scores_since_training[split] = {"num_images": output.num_samples, **scores}
        return output

    def _check_has_best_metric(self, metrics: dict[str, float]) -> None:
        """Some of a task's scores exist only for some data, as `top5_accuracy` does for over five classes."""
        names = [name.removeprefix("eval_") for name in metrics]
        chosen = self.args.metric_for_best_model
        if chosen and chosen.removeprefix("eval_") not in ("loss", *names):
            raise InputError(f"metric_for_best_model={chosen} is not among this data's scores: {', '.join(names)}")

    def _uses_task_metric(self, rows: Any) -> bool:
        return self.task_data is not None and not self.compute_metrics and self.task_data.can_score(rows.source)

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple:
        """Return Trainer's `(loss, logits, labels)`, and add the batch to the task's metric."""
        has_no_loss = REFERENCES in inputs and "labels" not in inputs
        if self.inference is not None and has_no_loss:
            scorer = self._scorer or Scorer(self.inference)
            predictions, references = scorer.add(self.network, self._prepare_inputs(inputs))
            if self._is_predicting or self.compute_metrics:
                return None, predictions, references
            return None, None, None

        model_inputs = {name: value for name, value in inputs.items() if name != REFERENCES}
        loss, logits, labels = super().prediction_step(model, model_inputs, *args, **kwargs)
        if self._scorer is None or labels is None:
            return loss, logits, labels
        self._scorer.add(self.network, self._prepare_inputs(inputs), logits)
        if self._is_predicting:
            return loss, logits, labels
        return loss, None, None

    def _gather_summary(self, summary: Summary) -> Summary:
        """Join the rows of all processes, without the images that were repeated to fill the last batch."""
        padded = self.accelerator.pad_across_processes(summary, dim=1, pad_index=IGNORED)
        return self.gather_function(padded)
