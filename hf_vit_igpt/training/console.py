"""What a run shows its user: one progress bar, and a line for each evaluation."""

import sys
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..console import format_score, print_status


class Console(TrainerCallback):
    """Replaces Trainer's progress bars and its printed dicts. `metric` is the score to show after an evaluation."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self.loss_text = ""
        self.bar = tqdm(disable=True)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar = tqdm(
            desc="Training",
            total=None if args.time_limit else state.max_steps,
            initial=state.global_step,
            unit="step",
            disable=args.disable_tqdm or not state.is_world_process_zero,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 15,  # a log file keeps every update
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            self.loss_text = format_score("loss", logs["loss"])
            self.bar.set_postfix_str(self.loss_text, refresh=False)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        line = f"Step {state.global_step:,}"
        if not args.time_limit:
            line += f" of {state.max_steps:,}"
        if self.loss_text:
            line += f", {self.loss_text}"
        metrics = kwargs["metrics"]
        name = self.metric if f"eval_{self.metric}" in metrics else "loss"
        if f"eval_{name}" in metrics:
            line += f", validation {format_score(name, metrics[f'eval_{name}'])}"
        print_status(line)

    def close(self) -> None:
        self.bar.close()
