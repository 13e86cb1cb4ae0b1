# hf-vit-igpt train next-pixel --config cifar10-igpt.yaml --output_dir runs/cifar10-igpt
model: igpt-nano
data: uoft-cs/cifar10
validation_fraction: 0.05

image_size: 16
num_colors: 64

# Steps, not epochs, so that the run takes the same time on a subset as on all 50,000 images.
max_steps: 3000
per_device_train_batch_size: 16
learning_rate: 4e-3
warmup_steps: 0.05
horizontal_flip: 0.5
eval_steps: 1000
