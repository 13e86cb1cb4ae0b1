# For a model too large for one GPU, such as igpt-large: each GPU holds a share of the weights.
# accelerate launch --config_file fsdp.yaml --num_processes 8 -m hf_vit_igpt train ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2  # one for each GPU
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # around the blocks that each model names
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: FULL_STATE_DICT  # so that the saved model opens anywhere
