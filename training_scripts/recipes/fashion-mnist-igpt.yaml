# hf-vit-igpt train next-pixel --config fashion-mnist-igpt.yaml --output_dir runs/fashion-igpt
# The task masked-pixel takes the same recipe.
model: igpt-nano
data: zalando-datasets/fashion_mnist

image_size: 14
num_colors: 16

num_train_epochs: 2
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
learning_rate: 4e-3
warmup_steps: 0.05
