"""What we rely on in transformers beyond its public names. A release that drops one fails here, by name."""

import inspect

import pytest
from transformers import PreTrainedModel, Trainer, TrainingArguments

from hf_vit_igpt import VisionTrainer

# Each override, with the method of Trainer that must go on calling it.
OVERRIDDEN = {
    "_run_epoch": "_inner_training_loop",
    "_save_checkpoint": "_maybe_log_save_evaluate",
    "_save_rng_state": "_save_checkpoint",
    "_load_callback_state": "_init_training_state",
    "_load_best_model": "_finalize_training",
    "_push_from_checkpoint": "_save_checkpoint",
    "_get_dataloader": "get_train_dataloader",
    "_get_train_sampler": "get_train_dataloader",
}
CALLED = [
    *(
        (Trainer, name)
        for name in ("_prepare_inputs", "_get_output_dir", "_finish_current_push", "_hp_search_setup", "_save")
    ),
    (TrainingArguments, "_setup_devices"),
    (PreTrainedModel, "_upload_modified_files"),
]


@pytest.mark.parametrize(("name", "caller"), OVERRIDDEN.items())
def test_trainer_still_calls_what_we_override(name, caller):
    assert hasattr(Trainer, name)
    assert f"self.{name}" in inspect.getsource(getattr(Trainer, caller))


@pytest.mark.parametrize(("owner", "name"), CALLED)
def test_transformers_still_has_what_we_call(owner, name):
    assert hasattr(owner, name)


def test_no_override_is_missing_from_the_list():
    ours = [kind for kind in VisionTrainer.__mro__ if kind.__module__.startswith("hf_vit_igpt")]
    private = {name for kind in ours for name in vars(kind) if name.startswith("_") and not name.startswith("__")}
    assert private & set(vars(Trainer)) == set(OVERRIDDEN)
