"""An argument that changes a stock model's output works in the same way, or is refused by name."""

import copy

import pytest
import torch
import transformers as hf
from cases import CASES, main_output
from tiny import BLOCKS, gan_config, igpt_config, reid_config, scrambled, vit_config
from torch.nn import functional as F
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_vit_igpt import (
    IGPTConfig,
    IGPTForCausalImageModeling,
    IGPTForImageClassification,
    IGPTForMaskedImageModeling,
    InputError,
    PatchViTConfig,
    PatchViTForImageClassification,
    PatchViTForSemanticSegmentation,
    PatchViTModel,
    QueryDETRConfig,
    StagedCvTConfig,
    TransGANModel,
    TransReIDConfig,
    TransReIDForReidentification,
)
from hf_vit_igpt.models.transreid import batch_hard_triplet_loss

every_model = pytest.mark.parametrize("case", CASES, ids=str)
SHAPE = {**BLOCKS, "image_size": 8, "patch_size": 4}
IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(5, (2, 16), generator=torch.Generator().manual_seed(0))


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def imported(stock, model_class, **options):
    scrambled(stock).save_pretrained("stock")
    return model_class.from_pretrained("stock", **options)


def igpt(**fields):
    return scrambled(IGPTForCausalImageModeling(igpt_config(**fields)), 0.5)


# Every model


@every_model
def test_unknown_arguments_are_refused_and_harmless_ones_are_not(case):
    model, batch = case.model().eval(), case.batch(2)
    for name in ("is_causal", "token_type_ids", "encoder_hidden_states", "misspelt"):
        with pytest.raises(InputError, match=name):
            model(**batch, **{name: True})
    harmless = {"interpolate_pos_encoding": True, "use_cache": False, "head_mask": None, "attention_mask": None}
    torch.testing.assert_close(main_output(model(**batch, **harmless)), main_output(model(**batch)))


@every_model
def test_hidden_states_can_be_chosen_by_index(case):
    model, batch = case.model().eval(), case.batch(2)
    first, _, last = model(**batch, output_hidden_states=True).hidden_states
    torch.testing.assert_close(model(**batch, output_hidden_states=[0, -1]).hidden_states, (first, None, last))


def attend_without_values(module, query, key, value, attention_mask, **options):
    return sdpa_attention_forward(module, query, key, 0 * value, attention_mask, **options)


@every_model
def test_a_registered_attention_function_is_used(case, monkeypatch):
    for name, function in (("same", sdpa_attention_forward), ("other", attend_without_values)):
        monkeypatch.setitem(hf.AttentionInterface._global_mapping, name, function)
    model, batch = scrambled(case.model()), case.batch(2)
    expected = main_output(model(**batch))
    model.set_attn_implementation("same")
    assert_near(main_output(model(**batch)), expected)
    model.set_attn_implementation("other")
    assert not torch.allclose(main_output(model(**batch)), expected, atol=1e-3)


def test_a_gan_in_training_refuses_to_output_hidden_states():
    with pytest.raises(InputError, match="output_hidden_states"):
        TransGANModel(gan_config()).train()(IMAGES, output_hidden_states=True)


# Configs


@pytest.mark.parametrize(
    ("config_class", "name", "value"),
    [
        (PatchViTConfig, "initializer_range", 0.5),
        (TransReIDConfig, "pooler_act", "relu"),
        (IGPTConfig, "n_layer", 2),
        (StagedCvTConfig, "depth", [1, 1, 1]),
        (QueryDETRConfig, "d_model", 64),
    ],
)
def test_a_field_that_only_the_stock_config_has_is_refused(config_class, name, value):
    with pytest.raises(InputError, match=name):
        config_class(**{name: value})
    config = config_class(pad_token_id=0, my_note="kept")
    setattr(config, name, value)
    config.save_pretrained("saved")
    with pytest.raises(InputError, match=name):
        hf.AutoConfig.from_pretrained("saved", **{name: value})
    # What was saved still opens, alone and inside a composite model.
    assert hf.AutoConfig.from_pretrained("saved").my_note == "kept"
    hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(config, hf.GPT2Config()).save_pretrained("both")
    assert hf.AutoConfig.from_pretrained("both").encoder.my_note == "kept"


def test_loading_takes_use_cache_false():
    igpt().save_pretrained("saved")
    assert hf.AutoModelForCausalLM.from_pretrained("saved", use_cache=False)(IDS).cache is None


# ViT


@pytest.mark.parametrize("stock_class", [hf.ViTModel, hf.Dinov2Model])
def test_masked_patches_become_the_checkpoints_mask_token(stock_class):
    options = {"use_mask_token": True} if stock_class is hf.ViTModel else {}
    stock = stock_class(stock_class.config_class(intermediate_size=8, **SHAPE), **options)
    model, is_masked = (
        imported(stock, PatchViTModel, use_mask_token=True),
        torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0]]) > 0,
    )
    assert not model.untrained_keys
    assert_near(model(IMAGES, is_masked)[0], stock(IMAGES, bool_masked_pos=is_masked)[0])
    with pytest.raises(InputError, match="bool_masked_pos needs a mask token"):
        PatchViTModel.from_pretrained("stock")(IMAGES, is_masked)


def test_a_mask_token_can_be_added_and_the_pooling_left_out():
    PatchViTModel(vit_config(pooling="map")).save_pretrained("saved")
    model = hf.AutoModel.from_pretrained("saved", use_mask_token=True, add_pooling_layer=False)
    assert model.untrained_keys == {"embeddings.mask_token"}
    assert not model.embeddings.mask_token.any()
    assert model(IMAGES).pooler_output is None


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_vits_attention_mask(implementation):
    stock = hf.ViTForImageClassification(hf.ViTConfig(intermediate_size=8, **SHAPE))
    model = imported(stock, PatchViTForImageClassification, attn_implementation=implementation)
    mask = torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 0, 1]])
    expected = stock(IMAGES, attention_mask=mask).logits
    assert not torch.allclose(expected, stock(IMAGES).logits, atol=1e-3)
    assert_near(model(IMAGES, attention_mask=mask).logits, expected)
    assert_near(model(IMAGES, attention_mask=mask.bool()[:, None, None].expand(-1, 1, 5, -1)).logits, expected)


# Losses


@pytest.mark.parametrize(
    ("num_labels", "inputs"),
    [
        (3, {"labels": torch.tensor([1, -100])}),
        (3, {"labels": torch.tensor([[1], [2]])}),
        (3, {"labels": torch.tensor([1, 0]), "num_items_in_batch": torch.tensor(8)}),
        (3, {"labels": torch.tensor([[1.0, 0, 1], [0, 0, 0]])}),
        (3, {"labels": torch.tensor([[1.0, 0, 0], [0, 1, 0]])}),
        (1, {"labels": torch.tensor([0.5, -100])}),
    ],
    ids=["ignored", "column", "accumulated", "multi-hot", "one-hot", "regression"],
)
def test_classification_losses_equal_the_stock_vits(num_labels, inputs):
    stock = hf.ViTForImageClassification(hf.ViTConfig(intermediate_size=8, num_labels=num_labels, **SHAPE))
    model = imported(stock, PatchViTForImageClassification)
    torch.testing.assert_close(model(IMAGES, **inputs).loss, stock(IMAGES, **inputs).loss)
    assert model.config.problem_type == stock.config.problem_type


def test_soft_labels_need_the_single_label_problem_type():
    model = scrambled(PatchViTForImageClassification(vit_config(problem_type="single_label_classification")))
    labels = torch.tensor([[0.7, 0.3, 0], [0, 0, 1]])
    outputs = model(IMAGES, labels)
    torch.testing.assert_close(outputs.loss, F.cross_entropy(outputs.logits, labels))


@pytest.mark.parametrize("num_labels", [1, 3])
def test_the_segmentation_loss_equals_segformers(num_labels):
    labels = torch.randint(max(2, num_labels), (2, 8, 8))
    labels[0, :7] = 255
    model = scrambled(PatchViTForSemanticSegmentation(vit_config(num_labels=num_labels, dice_loss_weight=0.0)))
    outputs = model(IMAGES, labels)
    stage = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [4], "patch_sizes": [3], "strides": [2]}
    config = hf.SegformerConfig(num_encoder_blocks=1, num_attention_heads=[1], num_labels=num_labels, **stage)
    stock = hf.SegformerForSemanticSegmentation(config)
    stock.decode_head.register_forward_hook(lambda *_: outputs.logits)
    torch.testing.assert_close(outputs.loss, stock(IMAGES, labels=labels).loss)


def test_the_masked_pixel_loss_is_a_mean_over_the_hidden_pixels():
    is_hidden = torch.arange(16) < torch.tensor([[1], [9]])
    outputs = scrambled(IGPTForMaskedImageModeling(igpt_config()))(IDS, IDS, is_hidden)
    torch.testing.assert_close(outputs.loss, F.cross_entropy(outputs.logits[is_hidden], IDS[is_hidden]))


def test_the_next_pixel_loss_is_a_mean_over_the_labelled_pixels():
    labels = IDS.clone()
    labels[0, :11] = -100
    outputs = igpt()(IDS, labels)
    torch.testing.assert_close(outputs.loss, F.cross_entropy(outputs.logits.mT, labels))


@pytest.mark.parametrize(
    ("model_class", "config", "inputs", "labels"),
    [
        (IGPTForImageClassification, igpt_config(), IDS, torch.tensor([0, 1])),
        (IGPTForMaskedImageModeling, igpt_config(), IDS, IDS.where(torch.arange(16) < 5, -100)),
        (PatchViTForSemanticSegmentation, vit_config(), IMAGES, torch.arange(128).view(2, 8, 8) % 3),
        (TransReIDForReidentification, reid_config(), IMAGES, torch.tensor([0, 1])),
    ],
    ids=["classifier", "masked", "segmenter", "reid"],
)
def test_an_unlabelled_image_does_not_change_the_loss(model_class, config, inputs, labels):
    model = scrambled(model_class(config))
    more_inputs = torch.cat([inputs, inputs[:1]])
    more_labels = torch.cat([labels, torch.full_like(labels[:1], -100)])
    torch.testing.assert_close(model(more_inputs, labels=more_labels).loss, model(inputs, labels=labels).loss)


def test_the_triplet_loss_needs_no_backward_pass_of_cdist():
    features, identities = torch.randn(7, 4, requires_grad=True), torch.tensor([0, 0, 0, 1, 1, 2, 3])
    distances, is_same = torch.cdist(features, features), identities[:, None] == identities
    expected = F.softplus((distances * is_same).amax(1) - distances.masked_fill(is_same, torch.inf).amin(1)).mean()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients = torch.autograd.grad(batch_hard_triplet_loss(features, identities), features)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, features))
    assert "aten::_cdist_backward" not in {event.name for event in profile.events()}


# iGPT


@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_the_cache_works_under_its_earlier_name():
    model = igpt()
    cache = model(IDS[:, :6], use_cache=True).cache
    logits = model(IDS[:, 6:], past_key_values=cache, attention_mask=torch.ones(2, 16)).logits
    assert_near(logits, model(IDS).logits[:, 6:])
    cache.crop(-13)
    with pytest.raises(InputError, match="not cropped"):
        model(IDS[:, 3:], cache=cache)


def test_a_copied_cache_works_and_a_reordered_one_is_refused():
    model = igpt().requires_grad_(False)
    cache = model(IDS[:, :6], use_cache=True).cache
    assert_near(model(IDS[:, 6:], cache=copy.deepcopy(cache)).logits, model(IDS).logits[:, 6:])
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(InputError, match="reordered"):
        model(IDS[:, 6:].flip(0), cache=cache)


@pytest.mark.parametrize(
    "model_class", [IGPTForCausalImageModeling, IGPTForMaskedImageModeling, IGPTForImageClassification]
)
def test_inputs_embeds_stand_for_input_ids(model_class):
    model = scrambled(model_class(igpt_config()))
    options = {"bool_masked_pos": IDS == 1} if model_class is IGPTForMaskedImageModeling else {}
    before = model(IDS, **options).logits
    table = torch.nn.Embedding(6, 16)
    model.set_input_embeddings(table)
    assert model.get_input_embeddings() is table
    expected = model(IDS, **options).logits
    assert not torch.allclose(expected, before)
    assert_near(model(inputs_embeds=table(IDS), **options).logits, expected)


@pytest.mark.parametrize(
    ("fields", "inputs"),
    [
        ({}, {"input_ids": IDS, "attention_mask": IDS > 0}),
        ({}, {"input_ids": IDS, "position_ids": torch.arange(16).flip(0)[None]}),
        ({"pixel_order": "wavefront"}, {"inputs_embeds": torch.zeros(2, 16, 16)}),
        ({"pixel_order": "wavefront"}, {"input_ids": IDS, "use_cache": True}),
    ],
)
def test_what_igpt_cannot_follow_is_refused(fields, inputs):
    with pytest.raises(InputError, match=list(inputs)[-1]):
        igpt(**fields)(**inputs)


# generate

both_orders = pytest.mark.parametrize("pixel_order", ["raster", "wavefront"])


@both_orders
def test_a_plain_generation_config_and_harmless_settings_are_taken(pixel_order):
    model, prefix = igpt(pixel_order=pixel_order), IDS[:, :4]
    config = hf.GenerationConfig(do_sample=True, top_k=1, max_new_tokens=12, num_beams=1, repetition_penalty=1.0)
    harmless = {"pad_token_id": 0, "min_new_tokens": 3, "renormalize_logits": True, "prefill_chunk_size": 2}
    found = model.generate(prefix, generation_config=config, attention_mask=torch.ones(2, 4), **harmless)
    assert torch.equal(found, model.sample(2, prefix=prefix, temperature=0))


@both_orders
def test_the_models_own_generation_config_fills_in_a_given_one(pixel_order):
    model = igpt(pixel_order=pixel_order)
    model.generation_config.do_sample = False
    found = model.generate(IDS[:, :4], hf.GenerationConfig(max_new_tokens=12))
    assert torch.equal(found, model.sample(2, prefix=IDS[:, :4], temperature=0))


@pytest.mark.parametrize("given", [None, hf.GenerationConfig(max_new_tokens=16)], ids=["alone", "with another"])
def test_suppressed_tokens_in_the_models_generation_config(given):
    raster, wavefront = igpt(), igpt(pixel_order="wavefront")
    for model in (raster, wavefront):
        model.generation_config.suppress_tokens = [0, 1, 2, 3]
    assert (raster.generate(generation_config=given) == 4).all()
    with pytest.raises(InputError, match="suppress_tokens"):
        wavefront.generate(generation_config=given)


@both_orders
@pytest.mark.parametrize(
    "option",
    [
        {"attention_mask": torch.tensor([[0, 1, 1, 1]])},
        {"inputs_embeds": torch.zeros(1, 4, 16)},
        {"position_ids": torch.arange(4)[None]},
        {"guidance_scale": 2.0},
        {"misspelt": 1},
        {"output_misspelt": True},
        {"attention_mask": torch.ones(1, 9)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_generate_cannot_follow_is_refused(pixel_order, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        igpt(pixel_order=pixel_order).generate(IDS[:1, :4], **option)


def test_generate_takes_a_logits_processor_by_position():
    processors = hf.LogitsProcessorList([hf.SuppressTokensLogitsProcessor([0, 1, 2, 3])])
    assert (igpt().generate(None, None, processors) == 4).all()


def test_generate_refuses_a_start_token_among_the_pixels():
    with pytest.raises(InputError, match="from 0 to 4"):
        igpt().generate(torch.tensor([[5, 1], [1, 2]]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[1], [2, 3]]},
        {"eos_token_id": 2, "pad_token_id": 0, "min_new_tokens": 4},
        {"prompt_lookup_num_tokens": 2},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_generate_agrees_with_image_gpt(options):
    stock = hf.ImageGPTForCausalImageModeling(
        hf.ImageGPTConfig(n_embd=32, n_layer=2, n_head=2, n_positions=16, vocab_size=6)
    )
    model = imported(stock, IGPTForCausalImageModeling)
    tokens = F.pad(IDS[:1, :4], (1, 0), value=5)
    options = {"do_sample": False, "max_new_tokens": 10, **options}
    # ImageGPT counts the start token as a colour, which its beam search cannot do.
    stock.config.vocab_size = 5
    stock_options = {name: value for name, value in options.items() if "cache" not in name and "lookup" not in name}
    expected = stock.generate(tokens, use_cache=False, **stock_options)
    assert torch.equal(model.generate(tokens, **options), expected)
    assert torch.equal(
        model.generate(tokens[:, 1:], return_dict_in_generate=True, **options).sequences, expected[:, 1:]
    )
