"""DETR against transformers'."""

import pytest
import torch
import transformers as hf
from tiny import detr_config, noise_image, scrambled

from hf_vit_igpt import QueryDETRForObjectDetection, QueryDETRImageProcessor

SMALL = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "num_queries": 6, "num_labels": 4}
SMALL |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_attention_heads": 2, "decoder_attention_heads": 2}

LABELS = [
    {"class_labels": torch.tensor([2, 0]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.4], [0.3, 0.6, 0.5, 0.1]])},
    {"class_labels": torch.zeros(0, dtype=torch.long), "boxes": torch.zeros(0, 4)},
    {"class_labels": torch.tensor([3]), "boxes": torch.tensor([[0.7, 0.2, 0.3, 0.3]])},
]
PHOTOS = [noise_image(64, 96), noise_image(90, 70, 1), noise_image(40, 40, 2)]


def stock_detr(**fields):
    resnet = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 1, 1], out_features=["stage4"]
    )
    model = scrambled(hf.DetrForObjectDetection(hf.DetrConfig(**{**SMALL, "backbone_config": resnet, **fields})), 0.1)
    for values in model.buffers():
        values.uniform_(0.5, 1.0)
    model.save_pretrained("stock")
    hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 80}).save_pretrained("stock")
    return model


def assert_same_answers(ours, stock, inputs, labels, tolerance):
    with torch.no_grad():
        found, expected = ours(**inputs, labels=labels), stock(**inputs, labels=labels)
    for name in ("logits", "pred_boxes", "loss"):
        torch.testing.assert_close(found[name], expected[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize("auxiliary_loss", [False, True])
def test_a_padded_batch_gives_transformers_outputs_and_loss(cli, auxiliary_loss):
    stock = stock_detr(auxiliary_loss=auxiliary_loss)
    cli("convert", "stock", "--to", "native", "--output_dir", "native")
    inputs = hf.AutoImageProcessor.from_pretrained("stock")(PHOTOS, return_tensors="pt")
    assert not inputs["pixel_mask"].all()
    assert_same_answers(hf.AutoModelForObjectDetection.from_pretrained("native"), stock, inputs, LABELS, 1e-4)


@pytest.mark.download
def test_the_published_detr():
    name = "facebook/detr-resnet-50"
    inputs = QueryDETRImageProcessor.from_pretrained(name, size=160)(PHOTOS, return_tensors="pt")
    ours, stock = QueryDETRForObjectDetection.from_pretrained(name), hf.DetrForObjectDetection.from_pretrained(name)
    assert_same_answers(ours, stock, inputs, LABELS, 1e-3)


def test_the_processor_gives_transformers_pixels_and_boxes():
    stock = stock_detr()
    ours, theirs = QueryDETRImageProcessor.from_pretrained("stock"), hf.AutoImageProcessor.from_pretrained("stock")
    found, expected = ours(PHOTOS, return_tensors="pt"), theirs(PHOTOS, return_tensors="pt")
    torch.testing.assert_close(found["pixel_values"], expected["pixel_values"], atol=1.1 / 255 / 0.224, rtol=0)
    assert torch.equal(found["pixel_mask"], expected["pixel_mask"].bool())
    outputs, sizes = stock(**expected), [photo.size[::-1] for photo in PHOTOS]
    torch.testing.assert_close(*(each.post_process_object_detection(outputs, 0.05, sizes) for each in (ours, theirs)))


def test_padded_labels_equal_a_list_of_labels():
    model, pixels = scrambled(QueryDETRForObjectDetection(detr_config(num_labels=4))), torch.randn(3, 3, 8, 8)
    rows = [torch.column_stack([each["class_labels"], each["boxes"]]) for each in LABELS]
    padded = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
    torch.testing.assert_close(model(pixels, labels=padded).loss, model(pixels, labels=LABELS).loss)


def test_boxes_in_pixels_are_refused():
    labels = [{"class_labels": torch.tensor([0]), "boxes": torch.tensor([[2.0, 2, 4, 4]])}]
    with pytest.raises(ValueError, match="fractions of the unpadded image"):
        QueryDETRForObjectDetection(detr_config())(torch.randn(1, 3, 8, 8), labels=labels)


def test_a_new_label_set_replaces_only_the_class_head():
    stock_detr()
    before = QueryDETRForObjectDetection.from_pretrained("stock").state_dict()
    after = QueryDETRForObjectDetection.from_pretrained("stock", id2label={0: "cat", 1: "dog"}).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["classifier.weight", "classifier.bias"]
    assert len(after["classifier.bias"]) == 3


def test_learned_positions_are_refused():
    stock_detr(position_embedding_type="learned")
    with pytest.raises(ValueError, match="position_embedding_type"):
        QueryDETRForObjectDetection.from_pretrained("stock")
