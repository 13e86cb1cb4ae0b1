# Run on every host, with its own rank and the first host's address. All hosts need the data. The first gets the output.
# accelerate launch --config_file several_hosts.yaml --machine_rank RANK --main_process_ip ADDRESS -m hf_vit_igpt train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16  # the GPUs of all hosts together
main_process_port: 29500
rdzv_backend: static
same_network: true
