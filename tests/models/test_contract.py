"""What holds for every model class."""

import copy
import re

import pytest
import torch
from cases import CASES, as_rows, main_output
from tiny import assert_same_weights, noise_image, scrambled
from transformers import AutoImageProcessor, AutoModel, Trainer, TrainingArguments

import hf_vit_igpt
from hf_vit_igpt import VisionTrainer
from hf_vit_igpt.models.auto import FAMILIES
from hf_vit_igpt.models.layers import MLP

every_model = pytest.mark.parametrize("case", CASES, ids=str)
every_head = pytest.mark.parametrize("case", [case for case in CASES if case.has_head], ids=str)

# As in the papers: no head reads the patches' last queries in CvT, and DETR's first self-attention sees only zeros.
INERT = r"^cvt.stages.1.blocks.0.attention.query_filter|decoder_blocks.0.(attention|norm1.weight)"


def loss_of(model, batch):
    outputs = model(**batch)
    return outputs.loss if "loss" in outputs else outputs.last_hidden_state.sin().mean()


def gradients(model, batch):
    model.train().zero_grad()
    torch.manual_seed(0)  # a GAN's loss is random
    loss_of(model, batch).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_the_suite_covers_every_model_class():
    classes = {model for family in FAMILIES for model in family.models.values()}
    assert classes == {case.model_class for case in CASES}
    assert {model.__name__ for model in classes} <= set(hf_vit_igpt.__all__)


@every_model
def test_saving_and_reloading_through_the_auto_classes(case):
    model, batch = scrambled(case.model()), case.batch(2)
    model.save_pretrained("saved")
    case.processor().save_pretrained("saved")
    loaded, info = case.auto_class.from_pretrained("saved", output_loading_info=True)
    assert type(loaded) is case.model_class
    assert not any(info.values())
    assert_same_weights(loaded, model)
    torch.testing.assert_close(main_output(loaded(**batch)), main_output(model(**batch)))
    assert AutoImageProcessor.from_pretrained("saved").to_dict() == case.processor().to_dict()


@every_head
def test_a_head_checkpoint_loads_as_its_backbone(case):
    model = scrambled(case.model())
    model.save_pretrained("saved")
    assert_same_weights(AutoModel.from_pretrained("saved"), model.base_model)


@every_model
def test_the_processor_feeds_the_model(case):
    processor = case.processor()
    other_size = (5, 3) if getattr(processor, "do_resize", True) else (20, 30)
    inputs = processor([noise_image(20, 30), noise_image(*other_size)], return_tensors="pt")
    output = main_output(case.model().eval()(**inputs))
    assert len(output) == 2
    assert output.isfinite().all()


@every_model
def test_an_image_does_not_depend_on_its_batch(case):
    model, batch = scrambled(case.model()), case.batch(3)
    alone = [main_output(model(**{name: value[[row]] for name, value in batch.items()})) for row in range(3)]
    torch.testing.assert_close(torch.cat(alone), main_output(model(**batch)))


@every_model
def test_every_parameter_gets_a_gradient(case):
    found = gradients(case.model(), case.batch(3))
    assert [name for name, gradient in found.items() if gradient is None] == []
    assert [name for name, gradient in found.items() if not gradient.any() and not re.search(INERT, name)] == []


@every_model
def test_activation_checkpointing_recomputes_and_changes_nothing(case):
    model, batch = scrambled(case.model()), case.batch(2)
    twin = copy.deepcopy(model)
    plain = gradients(twin, batch)
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    calls = []
    next(part for part in model.modules() if isinstance(part, MLP)).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    torch.testing.assert_close(gradients(model, batch), plain)
    assert len(calls) == 2
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))  # batch norms count once


@every_model
def test_attention_maps_come_on_request_and_agree_with_the_fused_path(case):
    model, batch = scrambled(case.model()), case.batch(2)
    explicit = model(**batch, output_attentions=True, output_hidden_states=True)
    torch.testing.assert_close(main_output(explicit), main_output(model(**batch)))
    assert (len(explicit.attentions), len(explicit.hidden_states)) == (2, 3)
    for weights in explicit.attentions:
        torch.testing.assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))


@pytest.mark.parametrize("case", [case for case in CASES if case.has_head and not case.compares_images], ids=str)
@pytest.mark.parametrize("trainer_class", [Trainer, VisionTrainer])
def test_accumulation_equals_one_large_batch(case, trainer_class):
    start, rows = scrambled(case.model()), as_rows(case.batch(8))
    for part in start.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.requires_grad_(False)  # so that it uses its running statistics, not those of a batch
    if trainer_class is Trainer and start.count_loss_pixels(case.batch(1)) is not None:
        # As with stock models, it averages the batches' means, so each image must have the same pixels labelled.
        masks = {name: rows[0][name] for name in ("labels", "bool_masked_pos") if name in rows[0]}
        rows = [row | masks for row in rows]
    expected = copy.deepcopy(start)
    with torch.no_grad():
        with torch.enable_grad():
            steps = gradients(expected, torch.utils.data.default_collate(rows))
        for name, parameter in expected.named_parameters():
            parameter -= 0.1 * steps.get(name, 0)
    # Plain SGD, as Adam and clipping would both hide a gradient of the wrong size.
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    args = TrainingArguments("run", per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings)
    trainer_class(start, args, train_dataset=rows).train()
    assert_same_weights(start.cpu(), expected, atol=1e-5)


@every_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights(case, dtype):
    model, batch = scrambled(case.model(), 0.05), case.batch(2)
    model.save_pretrained("saved")
    output = main_output(case.model_class.from_pretrained("saved", dtype=dtype)(**batch))
    assert output.dtype == (torch.float32 if "full_color" in case.fields else dtype)  # its logits hold pixel values
    torch.testing.assert_close(output.float(), main_output(model(**batch)), atol=0.08, rtol=0.02)


@every_model
def test_bf16_autocast_gives_nearly_the_same_gradients(case):
    model, batch = scrambled(case.model(), 0.05), case.batch(4)
    exact = torch.cat([gradient.flatten() for gradient in gradients(model, batch).values()])
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, batch)
    loss.backward()
    mixed = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    # The slopes of DETR's box losses and ReLUs jump, so rounding moves its gradients further.
    assert (mixed - exact).norm() < (0.15 if "pred_boxes" in model.main_outputs else 0.05) * exact.norm()


@every_head
def test_overfitting_one_batch(case):
    model, batch = case.model().train(), case.batch(3)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    # A box loss keeps its slope at the optimum, so it settles only as the learning rate falls.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 160)
    first = loss_of(model, batch).item()
    for _ in range(160):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        if loss < 0.15 * first:
            break
        loss.backward()
        optimizer.step()
        schedule.step()
    assert loss < 0.15 * first


@every_head
def test_the_stock_trainer_restores_every_tensor(case):
    rows = as_rows(case.batch(4))
    settings = {"per_device_train_batch_size": 4, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2}
    whole = Trainer(case.model(), TrainingArguments("whole", **settings), train_dataset=rows)
    whole.train()
    resumed = Trainer(scrambled(case.model()), TrainingArguments("resumed", **settings), train_dataset=rows)
    resumed.train("whole/checkpoint-2")
    assert_same_weights(resumed.model, whole.model, atol=1e-4)
