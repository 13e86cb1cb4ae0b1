"""Train or fine-tune a ViT classifier. Copy this file and edit it.

python train_vit.py digits runs/vit
python train_vit.py my_photos runs/vit --pretrained facebook/dinov2-small --epochs 3
"""

import argparse

from transformers import set_seed

from hf_vit_igpt import (
    PatchViTConfig,
    PatchViTForImageClassification,
    PatchViTImageProcessor,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("output_dir")
parser.add_argument("--pretrained")
parser.add_argument("--epochs", type=float, default=20)
options = parser.parse_args()

set_seed(0)
data = load_images(options.data)
id2label = dict(enumerate(data["train"].features["label"].names))

if options.pretrained:
    processor = PatchViTImageProcessor.from_pretrained(options.pretrained)
    model = PatchViTForImageClassification.from_pretrained(options.pretrained, id2label=id2label)
    recipe = {"learning_rate": 5e-5, "layer_decay": 0.8, "head_learning_rate": 2e-3}
else:
    processor = PatchViTImageProcessor(size=16)
    model = PatchViTForImageClassification(PatchViTConfig.from_preset("vit-nano", image_size=16, id2label=id2label))
    recipe = {"learning_rate": 1e-3, "random_shift": 1}

args = VisionTrainingArguments(
    options.output_dir,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=32,
    lr_scheduler_type="cosine",
    warmup_steps=0.1,
    weight_decay=0.05,
    label_smoothing_factor=0.1,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    **recipe,
)
trainer = VisionTrainer(
    model, args, train_dataset=data["train"], eval_dataset=data["validation"], processing_class=processor
)
trainer.train()
trainer.save_model()
if "test" in data:
    print(trainer.evaluate(data["test"], metric_key_prefix="test"))
trainer.create_model_card(dataset=options.data)
