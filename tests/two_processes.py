"""Run by test_processes.py, in two processes and alone. Each rank saves what it saw, learned and scored."""

import torch
from cases import CASES, as_rows
from safetensors.torch import save_file
from tiny import gan_config, gan_processor, igpt_config, ipt_config, reid_config, vit_config, vit_processor

from hf_vit_igpt import (
    IGPTForMaskedImageModeling,
    IGPTImageProcessor,
    IPTForImageRestoration,
    IPTImageProcessor,
    PatchViTForImageClassification,
    TransGANModel,
    TransReIDForReidentification,
    VisionTrainer,
    VisionTrainingArguments,
)
from hf_vit_igpt.distributed import local_rank, world_size


def run(name, data, resume=None):
    torch.manual_seed(local_rank())  # so that the ranks start from different weights, and fit different palettes
    if name == "vit":
        model, processor = PatchViTForImageClassification(vit_config(num_labels=2)), vit_processor()
    else:
        model = IGPTForMaskedImageModeling(igpt_config(pixel_order="wavefront"))
        processor = IGPTImageProcessor.fit(data["train"]["image"][local_rank() :], 5, 4, seed=local_rank())
    # 36 images in steps of 10 or 8 leave a last step of 6 or 4: a short part for the second rank, or none.
    total_batch_size = 10 if name == "vit" else 8
    args = VisionTrainingArguments(
        f"{name}-of-{world_size()}",
        per_device_train_batch_size=total_batch_size // world_size(),
        per_device_eval_batch_size=3,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        random_shift=1,
        ema_decay=0.9,
        save_steps=6,
        ddp_backend="gloo" if world_size() > 1 else None,  # with stock arguments, this makes the ranks diverge
        use_cpu=torch.accelerator.is_available(),
    )
    trainer, seen = VisionTrainer(model, args, None, data["train"], None, processor), []
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: (
        seen.extend(row.seed for row in rows if row.training and row.weight) or collate(rows)
    )
    trainer.train(resume and f"{args.output_dir}/checkpoint-6")
    scores = trainer.evaluate(data["test"].select(range(11)))
    found = {"seen": torch.tensor(seen), "palette": torch.tensor(getattr(processor, "palette", []))}
    found["score"] = torch.tensor(scores.get("eval_nats_per_pixel", scores.get("eval_macro_f1")))
    save_file(
        found | model.state_dict(), f"{name}-{local_rank()}-of-{world_size()}{'-resumed' * bool(resume)}.safetensors"
    )


def step_every_head():
    """Three steps, as a parameter without a gradient would stop the second."""
    weights = {}
    for case in filter(lambda case: case.has_head, CASES):
        torch.manual_seed(0)
        model, rows = case.model(), as_rows(case.batch(4))
        args = VisionTrainingArguments(
            "heads", per_device_train_batch_size=2, max_steps=3, save_strategy="no", use_cpu=True, muon=True
        )
        VisionTrainer(model, args, train_dataset=rows).train()
        weights[str(case)] = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    save_file(weights, f"heads-{local_rank()}.safetensors")


def run_whole_and_resumed(data):
    """The tasks whose batches or steps differ from one to the next, cut in the middle of an epoch."""
    if local_rank() == 0:
        for part in (PatchViTForImageClassification(vit_config()), vit_processor()):
            part.save_pretrained("features")
    tasks = {
        "gan": (TransGANModel, gan_config(feature_model="features", steps_per_generator_step=2), gan_processor()),
        "restoration": (
            IPTForImageRestoration,
            ipt_config(restorations=["denoise9", "denoise50"]),
            IPTImageProcessor(),
        ),
        "reid": (TransReIDForReidentification, reid_config(num_labels=2, images_per_identity=2), vit_processor()),
    }
    scored = (
        data["test"].select(range(11)).map(lambda row: {"image": row["image"].resize((12, 12))}, keep_in_memory=True)
    )
    for resume in (False, True):
        found = {}
        for name, (model_class, config, processor) in tasks.items():
            torch.manual_seed(resume)
            settings = {"max_steps": 11, "save_steps": 7, "ema_decay": 0.9, "horizontal_flip": 0.5, "use_cpu": True}
            args = VisionTrainingArguments(f"{name}-of-{world_size()}", per_device_train_batch_size=4, **settings)
            trainer = VisionTrainer(model_class(config), args, None, data["train"], None, processor)
            trainer.train(f"{args.output_dir}/checkpoint-7" if resume else None)
            found[name] = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
            found[f"{name} score"] = torch.tensor(trainer.evaluate(scored)[f"eval_{trainer.task.main_metric}"])
        save_file(found, f"tasks-{local_rank()}-of-{world_size()}{'-resumed' * resume}.safetensors")


def run_all(data):
    step_every_head()
    run_whole_and_resumed(data)
    for name in ("vit", "igpt"):
        run(name, data)
    run("vit", data, resume=True)
    torch.distributed.destroy_process_group()
