# accelerate launch --config_file several_gpus.yaml --num_processes 4 -m hf_vit_igpt train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2  # one for each GPU
