# The paper's CIFAR-10 fine-tuning of a pre-trained iGPT-S. It has not been run to the end.
# hf-vit-igpt train classification --config igpt-small-cifar10-finetune.yaml --output_dir runs/igpt-small-cifar10
# Pass --model FOLDER to start from a run of igpt-small-imagenet.yaml.
model: openai/imagegpt-small
data: uoft-cs/cifar10
validation_fraction: 0.1

generative_loss_weight: 1.0
hidden_dropout_prob: 0
attention_probs_dropout_prob: 0

# The paper's batch is 128. Divide the accumulation steps by the number of devices.
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
gradient_accumulation_steps: 16
num_train_epochs: 100
early_stopping_patience: 3
learning_rate: 3e-4
head_learning_rate: 3e-4
layer_decay: 1
adam_beta2: 0.95
weight_decay: 0
label_smoothing_factor: 0
lr_scheduler_type: constant_with_warmup
warmup_steps: 352  # one epoch
random_shift: 4
horizontal_flip: 0.5
