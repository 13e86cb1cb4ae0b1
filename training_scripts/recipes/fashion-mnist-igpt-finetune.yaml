# hf-vit-igpt train classification --config fashion-mnist-igpt-finetune.yaml --model runs/fashion-igpt \
#     --output_dir runs/fashion-igpt-classifier
# MODEL is a folder trained with fashion-mnist-igpt.yaml, under either objective.
data: zalando-datasets/fashion_mnist

# One mean over the whole image would lose where things are, which a model this small cannot make up for.
pooling_grid: 7

num_train_epochs: 2
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
learning_rate: 2e-3
adam_beta2: 0.95
warmup_steps: 0.05
