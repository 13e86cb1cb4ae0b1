# hf-vit-igpt train restoration --config t91-restoration.yaml --data T91_FOLDER --output_dir runs/t91
model: ipt-nano
restorations: [sr2, denoise30]
validation_fraction: 0.06
max_steps: 10000
horizontal_flip: 0.5
vertical_flip: 0.5
