# hf-vit-igpt train classification --config fashion-mnist-igpt-finetune.yaml --model runs/fashion-igpt \
#     --output_dir runs/fashion-igpt-classifier
# MODEL is a folder trained with fashion-mnist-igpt.yaml, under either objective.
data: zalando-datasets/fashion_mnist

num_train_epochs: 1
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
learning_rate: 2e-3
adam_beta2: 0.95
warmup_steps: 0.05
