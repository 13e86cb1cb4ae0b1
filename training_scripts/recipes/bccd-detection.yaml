# hf-vit-igpt train detection --config bccd-detection.yaml --data BCCD --output_dir runs/bccd
# BCCD is the folder of that name in https://github.com/Shenggan/BCCD_Dataset.
model: facebook/detr-resnet-50

# Every smear has the same shape, and cells are large, so a small fixed size is enough.
image_size: [288, 384]
hidden_dropout_prob: 0.0

num_train_epochs: 12
per_device_train_batch_size: 2
learning_rate: 1e-4
backbone_learning_rate: 2e-5
head_learning_rate: 5e-4
warmup_steps: 0.05
eval_steps: 412

min_crop_area: 0.6
horizontal_flip: 0.5
vertical_flip: 0.5
