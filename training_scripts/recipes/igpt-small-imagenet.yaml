# The paper's iGPT-S pre-training. It is meant for several GPUs, and has not been run to the end.
# hf-vit-igpt train next-pixel --config igpt-small-imagenet.yaml --output_dir runs/igpt-small
# The task masked-pixel takes the same recipe.
model: igpt-small
data: ILSVRC/imagenet-1k

image_size: 32
num_colors: 512

# The paper's batch is 128. Divide the accumulation steps by the number of devices.
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
max_steps: 1000000
learning_rate: 3e-3
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0
lr_scheduler_type: cosine
warmup_steps: 10000  # one epoch
# The paper crops 224 pixels from a short side of 256 to 384, which is a third of the area or more.
min_crop_area: 0.33
eval_steps: 10000
logging_steps: 100
