# hf-vit-igpt train next-pixel --config cifar10-igpt-color.yaml --output_dir runs/cifar10-igpt-color
model: igpt-color-nano
data: uoft-cs/cifar10
validation_fraction: 0.02

max_steps: 8000
per_device_train_batch_size: 4
learning_rate: 5e-3
weight_decay: 0.02
lr_scheduler_type: linear
warmup_steps: 0.02
horizontal_flip: 0.5
eval_steps: 1000
