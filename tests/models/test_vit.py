import math

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score
from tiny import assert_same_weights, scrambled, vit_config

from hf_vit_igpt import PatchViTConfig, PatchViTForImageClassification, PatchViTForSemanticSegmentation, PatchViTModel
from hf_vit_igpt.models.losses import dice_loss


@pytest.fixture
def saved():
    model = scrambled(PatchViTForImageClassification(vit_config(num_labels=10)))
    model.save_pretrained("saved")
    return model


@pytest.mark.parametrize("size", ["tiny", "small", "base", "large", "huge"])
def test_presets_have_timms_parameter_counts(size):
    config = PatchViTConfig.from_preset(f"vit-{size}", num_labels=1000)
    with torch.device("meta"):
        model = PatchViTForImageClassification(config)
        peer = timm.create_model(f"vit_{size}_patch{config.patch_size}_224", num_classes=1000)
    assert model.num_parameters() == sum(parameter.numel() for parameter in peer.parameters())
    assert config.num_attention_heads == peer.blocks[0].attn.num_heads


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 15}, "cannot be split into 2 heads"),
        ({"image_size": 10}, "does not divide"),
        ({"pooling": "max"}, "must be one of"),
        ({"drop_path_rate": 1}, "under 1"),
        ({"format_version": 99}, "upgrade"),
    ],
)
def test_bad_configs_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        vit_config(**fields)


def test_every_grid_of_patches_works():
    model = PatchViTModel(vit_config(num_hidden_layers=0, num_channels=5))
    for rows in range(1, 21):
        for columns in range(1, 21):
            assert model(torch.zeros(1, 5, 4 * rows, 4 * columns))[0].shape[1] == rows * columns + 1
    with pytest.raises(ValueError, match="30x30"):
        model(torch.zeros(1, 5, 30, 30))


def test_unprocessed_pixels_are_refused():
    with pytest.raises(ValueError, match="image processor"):
        PatchViTModel(vit_config())(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_new_labels_replace_only_the_head(saved, dtype):
    names = {0: "a", 1: "b", 2: "c"}
    model = PatchViTForImageClassification.from_pretrained("saved", id2label=names, dtype=dtype)
    assert_same_weights(model.vit, saved.vit.to(dtype))
    loss = model(torch.randn(6, 3, 8, 8), torch.arange(6) % 3).loss
    assert loss.item() == pytest.approx(math.log(3), abs=0.05)
    model.save_pretrained("again")
    assert PatchViTConfig.from_pretrained("again").id2label == names


def test_an_untrained_head_is_announced(saved, caplog):
    assert PatchViTForImageClassification.from_pretrained("saved", num_labels=3).classifier.out_features == 3
    assert "Untrained" in caplog.text


def test_an_override_that_changes_what_the_weights_mean_is_announced(saved, caplog):
    PatchViTForImageClassification.from_pretrained("saved", num_attention_heads=4)
    assert "trained with another num_attention_heads" in caplog.text


def test_another_pooling_does_not_reuse_the_head(saved):
    model = PatchViTForImageClassification.from_pretrained("saved", pooling="mean")
    assert model.untrained_keys == {"classifier.weight", "classifier.bias"}
    assert not model.classifier.bias.any()


@pytest.mark.parametrize("lost", ["vit.blocks.1.mlp.fc1.weight", "classifier.weight"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(saved, lost):
    tensors = load_file("saved/model.safetensors")
    save_file({name: value.clone() for name, value in tensors.items() if name != lost}, "saved/model.safetensors")
    with pytest.raises(ValueError, match=lost):
        PatchViTForImageClassification.from_pretrained("saved")


def test_loading_at_another_size_equals_resizing_on_the_fly(saved):
    pixels = torch.randn(2, 3, 12, 20)
    resized = PatchViTForImageClassification.from_pretrained("saved", image_size=[12, 20])
    assert resized.vit.embeddings.positions.shape[1] == 16
    torch.testing.assert_close(resized(pixels).logits, saved(pixels).logits)


@pytest.mark.parametrize("num_channels", [1, 2, 4, 7])
def test_other_channel_counts_start_from_rgb_weights(saved, num_channels):
    grey = torch.randn(2, 1, 8, 8)
    PatchViTForImageClassification.from_pretrained("saved", num_channels=num_channels).save_pretrained("adapted")
    adapted = PatchViTForImageClassification.from_pretrained("adapted")
    torch.testing.assert_close(adapted(grey.expand(-1, num_channels, -1, -1))[0], saved(grey.expand(-1, 3, -1, -1))[0])


@pytest.mark.parametrize("pooling", ["cls", "mean", "cls_mean", "attention"])
def test_poolings_read_the_right_tokens(pooling):
    model = scrambled(PatchViTForImageClassification(vit_config(pooling=pooling, num_register_tokens=2)))
    pixels = torch.randn(2, 3, 8, 8)
    tokens = model.vit(pixels).last_hidden_state
    pooled = {"cls": tokens[:, 0], "mean": tokens[:, 3:].mean(1)}
    pooled["cls_mean"] = torch.cat([pooled["cls"], pooled["mean"]], 1)
    if pooling == "attention":
        weights = torch.einsum("btw,hw->bht", tokens, model.pool.queries.weight).softmax(-1)
        pooled[pooling] = torch.einsum("bht,bthd->bhd", weights, tokens.view(2, 7, 2, 8)).flatten(1)
    torch.testing.assert_close(model(pixels).logits, model.classifier(pooled[pooling]))


def test_features_of_chosen_layers():
    model, pixels = scrambled(PatchViTModel(vit_config(num_register_tokens=1))), torch.randn(2, 3, 8, 12)
    outputs = model(pixels, output_hidden_states=True)
    torch.testing.assert_close(model.features(pixels, [0, 1, 2], norm=False), list(outputs.hidden_states))
    (grid,) = model.features(pixels, form="grid")
    assert grid.shape == (2, 16, 2, 3)
    torch.testing.assert_close(grid[:, :, 1, 2], outputs.last_hidden_state[:, -1])
    with pytest.raises(ValueError, match="no layer 3"):
        model.features(pixels, [3])


def test_patch_dropout_and_drop_path_act_in_training_alone():
    pixels = torch.randn(1, 3, 8, 8).expand(16, -1, -1, -1)
    dropping = PatchViTModel(vit_config(patch_dropout=0.5))
    assert (dropping.train()(pixels)[0].shape[1], dropping.eval()(pixels)[0].shape[1]) == (3, 5)
    skipping = PatchViTModel(vit_config(drop_path_rate=0.5))
    assert skipping.train()(pixels)[0].std(0).max() > 0.1
    assert skipping.eval()(pixels)[0].std(0).max() < 1e-5


def test_the_dice_loss_of_sure_predictions_is_one_minus_macro_f1():
    truth, predicted = torch.tensor([0, 0, 0, 2, 255])[torch.randint(5, (1, 9, 9))], torch.randint(3, (1, 9, 9))
    f1 = f1_score(truth[truth != 255].numpy(), predicted[truth != 255].numpy(), labels=[0, 2], average="macro")
    assert dice_loss(50 * torch.eye(3)[predicted].movedim(-1, 1), truth, 255).item() == pytest.approx(1 - f1)


def test_segmentation_ignores_255_and_scores_at_the_labels_size():
    model, pixels = scrambled(PatchViTForSemanticSegmentation(vit_config())), torch.randn(1, 3, 8, 8)
    labels = torch.full((1, 8, 8), 255)
    assert model(pixels, labels).loss == 0
    labels[0, 2, 5] = 1
    outputs = model(pixels, labels)
    share = outputs.logits[0, :, 2, 5].softmax(0)[1]
    torch.testing.assert_close(outputs.loss, -share.log() + 1 - 2 * share / (share + 1))  # cross-entropy and Dice
    assert model(pixels, torch.zeros(1, 13, 21, dtype=torch.long)).loss > 0
