import pytest
import torch
from tiny import igpt_config, scrambled
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from hf_vit_igpt import (
    IGPTConfig,
    IGPTForCausalImageModeling,
    IGPTForImageClassification,
    IGPTForMaskedImageModeling,
    IGPTModel,
)
from hf_vit_igpt.models.igpt_heads import random_mask
from hf_vit_igpt.models.layers import RMSNorm


@pytest.fixture
def causal():
    return scrambled(IGPTForCausalImageModeling(igpt_config()))


@pytest.fixture
def masked():
    return scrambled(IGPTForMaskedImageModeling(igpt_config()))


@pytest.fixture
def ids():
    return torch.randint(5, (2, 16))


def changed_at(ids, pixel):
    changed = ids.clone()
    changed[:, pixel] = (changed[:, pixel] + 1) % 5
    return changed


@pytest.mark.parametrize(("size", "count"), [("small", 76_571_648), ("medium", 455_157_760), ("large", 1_362_250_752)])
def test_presets_have_the_papers_parameter_counts(size, count):
    with torch.device("meta"):
        assert IGPTForCausalImageModeling(IGPTConfig.from_preset(f"igpt-{size}")).num_parameters() == count


def test_a_pixel_changes_only_later_predictions(causal, ids):
    for pixel in range(16):
        moved = (causal(ids).logits - causal(changed_at(ids, pixel)).logits).abs().amax((0, 2)) > 0
        assert moved.tolist() == [later > pixel for later in range(16)]


def test_the_loss_covers_every_pixel_unshifted(causal, ids):
    outputs = causal(ids, ids)
    by_hand = -outputs.logits.log_softmax(-1).gather(2, ids[..., None]).mean()
    torch.testing.assert_close(outputs.loss, by_hand)
    torch.testing.assert_close(causal(ids, ids, smoothing=1e-8).loss, by_hand)


def test_probabilities_of_all_images_add_up_to_one():
    model = scrambled(IGPTForCausalImageModeling(igpt_config(image_size=2, num_colors=3)))
    images = torch.cartesian_prod(*[torch.arange(3)] * 4)
    nats = F.cross_entropy(model(images).logits.mT, images, reduction="none").sum(1)
    assert (-nats).exp().sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("chunks", [[1] * 16, [5, 7, 4]])
@pytest.mark.parametrize("explicit", [False, True])
def test_the_cache_agrees_with_one_pass(causal, ids, chunks, explicit):
    cache, parts = None, []
    for chunk in ids.split(chunks, dim=1):
        outputs = causal(chunk, cache=cache, use_cache=True, output_attentions=explicit)
        cache = outputs.cache
        parts.append(outputs.logits)
    torch.testing.assert_close(torch.cat(parts, 1), causal(ids).logits)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.rand(1, 16)}, "palette indices"),
        ({"pixel_values": torch.rand(1, 3, 4, 4)}, "takes input_ids"),
        ({"input_ids": torch.full((1, 16), 5)}, "adds the start token"),
        ({"input_ids": torch.zeros(1, 17, dtype=torch.long)}, "17 pixels"),
    ],
)
def test_wrong_inputs_are_explained(causal, inputs, message):
    with pytest.raises(ValueError, match=message):
        causal(**inputs)


def test_the_norm_does_not_overflow_in_float16():
    hidden = 300 + torch.randn(2, 64)
    torch.testing.assert_close(RMSNorm(64, 1e-5)(hidden.half()).float(), RMSNorm(64, 1e-5)(hidden), rtol=0.01, atol=0)


def test_the_mlp_agrees_with_the_papers_formula(causal):
    mlp, hidden = causal.igpt.blocks[0].mlp, torch.randn(3, 16)
    inner = mlp.fc1(hidden)
    torch.testing.assert_close(mlp(hidden), mlp.fc2(inner * (1.702 * inner).sigmoid()))


def test_a_hidden_pixel_changes_no_logit_and_a_seen_one_changes_all(masked, ids):
    hidden = (torch.arange(16) == 6).expand(2, -1)
    logits = masked(ids, bool_masked_pos=hidden).logits
    torch.testing.assert_close(masked(changed_at(ids, 6), bool_masked_pos=hidden).logits, logits)
    assert (masked(changed_at(ids, 15), bool_masked_pos=hidden).logits != logits).any(-1).all()


def test_the_masked_loss_covers_hidden_pixels_alone(masked, ids):
    hidden = (torch.arange(16) % 5 == 0).expand(2, -1)
    outputs = masked(ids, ids, hidden)
    torch.testing.assert_close(outputs.loss, F.cross_entropy(outputs.logits[hidden], ids[hidden]))
    torch.testing.assert_close(masked(ids, ids.where(hidden, -100)).loss, outputs.loss)


def test_default_masks_are_fixed_in_evaluation_and_random_in_training(masked, ids):
    torch.testing.assert_close(masked.eval()(ids, ids).loss, masked(ids, ids).loss)
    assert masked.train()(ids, ids).loss != masked(ids, ids).loss
    assert random_mask((200, 1024), 0.15).float().mean().item() == pytest.approx(0.15, abs=0.005)


def test_the_other_objective_is_refused_unless_asked_for(causal, masked, caplog):
    causal.save_pretrained("causal")
    masked.save_pretrained("masked")
    with pytest.raises(ValueError, match="has the causal objective"):
        IGPTForMaskedImageModeling.from_pretrained("causal")
    with pytest.raises(ValueError, match="has the masked objective"):
        IGPTForCausalImageModeling.from_pretrained("masked")
    IGPTForMaskedImageModeling.from_pretrained("causal", objective="masked")
    assert "mean nothing until it is trained again" in caplog.text


@pytest.mark.parametrize("objective", ["causal", "masked"])
def test_a_classifier_attends_as_its_backbone_was_trained(objective, request, ids):
    pretrained = request.getfixturevalue(objective)
    pretrained.save_pretrained("saved")
    classifier = IGPTForImageClassification.from_pretrained("saved", num_labels=4)
    expected = classifier.classifier(pretrained.igpt(ids).last_hidden_state.mean(1))
    torch.testing.assert_close(classifier(ids).logits, expected)


def test_the_joint_loss_adds_the_pretrained_pixel_loss(causal, ids):
    causal.save_pretrained("saved")
    classifier = IGPTForImageClassification.from_pretrained("saved", generative_loss_weight=0.5)
    labels = torch.tensor([0, 2])
    plain = classifier.eval()(ids, labels).loss
    torch.testing.assert_close(classifier.train()(ids, labels).loss, plain + 0.5 * causal(ids, ids).loss)


def test_truncating_keeps_a_layers_features(ids):
    model = scrambled(IGPTModel(igpt_config(pooling_grid=2)))
    (expected,) = model.features(ids, [1], form="pooled")
    model.truncate(1)
    assert expected.shape == (2, 64)
    torch.testing.assert_close(model(ids).pooler_output, expected)


def test_recomputing_the_activation_repeats_no_product_and_keeps_the_gradients():
    config = IGPTConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=4, num_colors=8)
    model, ids = IGPTForCausalImageModeling(config), torch.randint(8, (2, 16))
    gradients, operations = [], []
    for training in (True, False):
        with FlopCounterMode(display=False) as counter:
            loss = model.train(training)(ids, labels=ids).loss
            loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
        operations.append(counter.get_total_flops())
        model.zero_grad()
    torch.testing.assert_close(*gradients)
    assert operations[0] == operations[1] > 0
