# hf-vit-igpt train gan --config fashion-mnist-gan.yaml --output_dir runs/fashion-gan
model: transgan-nano
data: zalando-datasets/fashion_mnist
validation_fraction: 0.01
max_steps: 12000
per_device_train_batch_size: 24
backbone_learning_rate: 8e-4
lr_scheduler_type: linear
# 60,000 images are too many for a small discriminator to memorise, and it learns faster from plain ones.
differentiable_augmentation: false
feature_image_size: 56
