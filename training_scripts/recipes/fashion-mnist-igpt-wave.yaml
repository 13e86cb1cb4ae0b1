# hf-vit-igpt train next-pixel --config fashion-mnist-igpt-wave.yaml --output_dir runs/fashion-igpt-wave
# For samples, and for `probe --pooling_grid 2`.
model: igpt-wave-nano
data: zalando-datasets/fashion_mnist

image_size: 14
num_colors: 16

max_steps: 3000
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
learning_rate: 8e-3
lr_scheduler_type: linear
warmup_steps: 0.05
