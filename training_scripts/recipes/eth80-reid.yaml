# hf-vit-igpt train reid --config eth80-reid.yaml --data ETH80_IN_MARKET_LAYOUT --output_dir runs/eth80
model: facebook/dinov2-small
image_size: 98
patch_stride: 12
validation_fraction: 0.15
num_train_epochs: 8
horizontal_flip: 0.5
