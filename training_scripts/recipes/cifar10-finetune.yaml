# hf-vit-igpt train classification --config cifar10-finetune.yaml --output_dir runs/cifar10
model: facebook/dinov2-small
data: uoft-cs/cifar10
validation_fraction: 0.05

image_size: 112
pooling: cls_mean

num_train_epochs: 2
per_device_train_batch_size: 32
learning_rate: 1e-4
layer_decay: 0.8
head_learning_rate: 1e-3
weight_decay: 0.05
label_smoothing_factor: 0.1
min_crop_area: 0.8
horizontal_flip: 0.5
