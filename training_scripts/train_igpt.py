"""Train an iGPT to predict the next pixel, and draw samples. Copy this file and edit it.

python train_igpt.py digits runs/igpt --size 8 --colors 16
"""

import argparse
from pathlib import Path

from transformers import set_seed

from hf_vit_igpt import (
    IGPTConfig,
    IGPTForCausalImageModeling,
    IGPTImageProcessor,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("output_dir")
parser.add_argument("--size", type=int, default=16)
parser.add_argument("--colors", type=int, default=32)
parser.add_argument("--epochs", type=float, default=10)
options = parser.parse_args()

set_seed(0)
data = load_images(options.data)
processor = IGPTImageProcessor.fit(data["train"]["image"], num_colors=options.colors, size=options.size)
config = IGPTConfig.from_preset("igpt-nano", image_size=options.size, num_colors=processor.num_colors)
model = IGPTForCausalImageModeling(config)

args = VisionTrainingArguments(
    options.output_dir,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=16,
    learning_rate=3e-3,
    adam_beta2=0.95,
    lr_scheduler_type="cosine",
    warmup_steps=0.1,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
)
trainer = VisionTrainer(
    model, args, train_dataset=data["train"], eval_dataset=data["validation"], processing_class=processor
)
trainer.train()
trainer.save_model()
if "test" in data:
    print(trainer.evaluate(data["test"], metric_key_prefix="test"))
trainer.create_model_card(dataset=options.data)
if trainer.is_world_process_zero():
    for index, image in enumerate(processor.decode(model.sample(8))):
        image.save(Path(options.output_dir) / f"sample-{index}.png")
