# hf-vit-igpt train next-pixel --config cifar10-igpt-quick.yaml --output_dir runs/cifar10-igpt-quick
model: igpt-wave-nano
num_hidden_layers: 2  # in so short a run, more steps are worth more than depth
data: uoft-cs/cifar10
validation_fraction: 0.05

image_size: 16
num_colors: 64

max_steps: 950
per_device_train_batch_size: 16
learning_rate: 1.2e-2
lr_scheduler_type: linear
warmup_steps: 0.02
horizontal_flip: 0.5
