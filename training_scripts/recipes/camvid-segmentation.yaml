# hf-vit-igpt train segmentation --config camvid-segmentation.yaml --data CAMVID --output_dir runs/camvid
# CAMVID holds train/ and validation/, each with images/ and masks/, and id2label.json.
model: facebook/dinov2-small

# These are the defaults, less the evaluations on the way. The validation split is scored once, on the last weights.
eval_strategy: "no"
