# A larger model and a longer schedule than cifar10-igpt-color.yaml. It has not been run to the end.
# hf-vit-igpt train next-pixel --config cifar10-igpt-color-long.yaml --output_dir runs/cifar10-igpt-color-long
model: igpt-color-tiny
data: uoft-cs/cifar10
validation_fraction: 0.02

time_limit: 10500  # seconds, which the schedule is fitted into
per_device_train_batch_size: 8
learning_rate: 3e-3
weight_decay: 0.05
lr_scheduler_type: linear
warmup_steps: 0.01
horizontal_flip: 0.5
