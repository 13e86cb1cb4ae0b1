# hf-vit-igpt train classification --config fashion-mnist-vit.yaml --output_dir runs/fashion-vit
model: vit-nano
data: zalando-datasets/fashion_mnist
validation_fraction: 0.05

# In so short a run, a few wide layers on large patches fit sooner than a deeper model on small ones.
image_size: 28
patch_size: 7
hidden_size: 128
num_hidden_layers: 3
num_attention_heads: 4
intermediate_size: 320
pooling: attention

num_train_epochs: 5
per_device_train_batch_size: 64
per_device_eval_batch_size: 128
learning_rate: 1e-3
lr_scheduler_type: linear
warmup_steps: 0.05
adam_beta2: 0.99
weight_decay: 0.05
label_smoothing_factor: 0.1
# Five epochs are too few to overfit, so shifts would only slow the run down.
random_shift: 0
