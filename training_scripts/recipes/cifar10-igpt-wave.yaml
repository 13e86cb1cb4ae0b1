# hf-vit-igpt train next-pixel --config cifar10-igpt-wave.yaml --output_dir runs/cifar10-igpt-wave
model: igpt-wave-nano
data: uoft-cs/cifar10
validation_fraction: 0.05

image_size: 16
num_colors: 64

max_steps: 2700
per_device_train_batch_size: 16
learning_rate: 8e-3
lr_scheduler_type: linear
warmup_steps: 0.02
horizontal_flip: 0.5
eval_steps: 900
