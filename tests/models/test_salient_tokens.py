import pytest
import torch
from tiny import scrambled, vit_config

from hf_vit_igpt import PatchViTForImageClassification
from hf_vit_igpt.models.salient_tokens import draw_salient_tokens

ARCHITECTURES = [{"pooling": "cls_mean"}, {"pooling": "cls_mean", "rotary_base": 100.0, "num_register_tokens": 2}]


def test_an_odd_patch_is_always_drawn_and_the_prefix_stays_first():
    tokens = torch.ones(50, 2 + 64, 8) + 0.01 * torch.randn(50, 2 + 64, 8)
    tokens[:, 40] = -1
    indices = draw_salient_tokens(tokens, num_prefix_tokens=2, fraction=0.25)
    assert indices[:, :2].tolist() == [[0, 1]] * 50
    assert all(len(set(row)) == 2 + 16 and 40 in row for row in indices.tolist())
    assert len(indices.unique()) > 60  # the background is thinned out, and never left out for good


@pytest.mark.parametrize("fields", ARCHITECTURES)
def test_cached_tokens_and_shuffled_tokens_give_the_logits_of_the_pixels(fields):
    config = vit_config(num_hidden_layers=4, **fields)
    model = scrambled(PatchViTForImageClassification(config)).eval()
    pixel_values = torch.randn(3, config.num_channels, config.image_size, config.image_size)
    expected = model(pixel_values).logits
    for layer in (1, 4):
        (tokens,) = model.vit.features(pixel_values, [layer], norm=False)
        torch.testing.assert_close(model(cached_tokens=tokens, cached_layer=layer).logits, expected)
    # This fraction rounds to every patch, in a random order that their positions must follow.
    torch.testing.assert_close(model(pixel_values, token_fraction=0.999).logits, expected)
    assert not torch.allclose(model(pixel_values, token_fraction=0.5).logits, expected)
