# hf-vit-igpt train segmentation --config camvid-segmentation.yaml --data CAMVID --output_dir runs/camvid
# CAMVID holds train/ and validation/, each with images/ and masks/, and id2label.json.
model: facebook/dinov2-small

image_size: [336, 448]
segmentation_head: conv
dice_loss_weight: 1

num_train_epochs: 3
per_device_train_batch_size: 2
learning_rate: 3e-5
layer_decay: 0.8
head_learning_rate: 2e-3
warmup_steps: 0.05
min_crop_area: 0.5
horizontal_flip: 0.5
# The last weights are kept and scored once, so the validation split picks nothing.
eval_strategy: "no"
