"""Applying the training arguments that change the model itself: freezing, patch dropout and LoRA."""

import torch
from torch import nn

from ..models.backbone import BackboneMixin
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.vit_classification import PatchViTForImageClassification
from ..tasks.base.task import Task
from .arguments import VisionTrainingArguments
from .lora import add_lora, unwrap_lora


def set_up_model(model: nn.Module, args: VisionTrainingArguments, task: Task | None) -> nn.Module:
    """Change `model` in place and return it, inside a PEFT wrapper if `lora_rank` is set."""
    network = unwrap_lora(model)
    if task is not None:
        if not isinstance(network, task.model_classes):
            raise InputError(f"{type(network).__name__} does not fit the {task.name} task")
        network.config.task = task.name
    if args.freeze_backbone:
        network.freeze_backbone()
    if args.frozen_blocks:
        _freeze_lowest_blocks(network, args.frozen_blocks)
    if args.patch_dropout is not None:
        if not hasattr(network.config, "patch_dropout"):
            raise InputError(f"patch_dropout does not apply to {type(network).__name__}")
        network.config.patch_dropout = args.patch_dropout
    for name in ("progressive_resizing", "token_fraction"):
        if getattr(args, name) < 1 and not isinstance(network, PatchViTForImageClassification):
            raise InputError(f"{name} does not apply to {type(network).__name__}")
    if args.lora_rank is None:
        return model
    if task is not None:
        task.check_options(["lora_rank"], task.training_arguments)
    torch.manual_seed(args.seed)  # the adapters start from random values
    return add_lora(network, args.lora_rank, args.lora_alpha)


def _freeze_lowest_blocks(network: VisionPreTrainedModel, num_blocks: int) -> None:
    backbone = network.base_model
    if not isinstance(backbone, BackboneMixin) or num_blocks > len(backbone.blocks):
        raise InputError(f"frozen_blocks={num_blocks} needs a ViT or an iGPT with that many blocks")
    embeddings, *blocks = network.depth_groups()
    for module in (embeddings, *blocks[:num_blocks]):
        module.requires_grad_(False)
