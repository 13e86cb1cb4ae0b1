# hf-vit-igpt train masked-patch --config fashion-mnist-masked-patch.yaml --output_dir runs/fashion-encoder
model: vit-nano
data: zalando-datasets/fashion_mnist
validation_fraction: 0.01

num_train_epochs: 12
warmup_steps: 0.05
horizontal_flip: 0.5
muon: true
learning_rate: 0.004
