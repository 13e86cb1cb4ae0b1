"""What a run shows its user: one progress bar, and a line for each evaluation."""

import sys
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from .processes import is_first_process


def print_status(text: str) -> None:
    if is_first_process():
        tqdm.write(text, sys.stderr)


def score_text(name: str, value: float) -> str:
    return f"{name.replace('_', ' ')} {value:.3f}"


class Console(TrainerCallback):
    def __init__(self, metric: str) -> None:
        self.metric, self.loss = metric, ""
        self.bar = tqdm(disable=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = tqdm(
            desc="Training",
            total=None if args.time_limit else state.max_steps,
            initial=state.global_step,
            unit="step",
            disable=args.disable_tqdm or not state.is_world_process_zero,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 15,  # a log file keeps every update
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs:
            self.loss = score_text("loss", logs["loss"])
            self.bar.set_postfix_str(self.loss, refresh=False)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        name = self.metric if f"eval_{self.metric}" in metrics else "loss"
        parts = [f"Step {state.global_step:,}" + f" of {state.max_steps:,}" * (not args.time_limit), self.loss]
        if f"eval_{name}" in metrics:
            parts.append(f"validation {score_text(name, metrics[f'eval_{name}'])}")
        print_status(", ".join(filter(None, parts)))

    def close(self) -> None:
        self.bar.close()
