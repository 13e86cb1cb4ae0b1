# hf-vit-igpt train next-pixel --config sprites-igpt.yaml --data SPRITES --output_dir runs/sprites-igpt
# SPRITES is a folder of pixel art with a subfolder for each class. Its size and transparency are kept by default.
model: igpt-wave-nano
num_hidden_layers: 2
num_colors: 64
class_conditional: true
validation_fraction: 0.05

max_steps: 2200
per_device_train_batch_size: 2
learning_rate: 8e-3
lr_scheduler_type: linear
warmup_steps: 0.02
horizontal_flip: 0.5
