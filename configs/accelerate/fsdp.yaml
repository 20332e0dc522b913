# The policy, its value head and the optimizer sharded over the GPUs. Pass --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # With sharded state, no loadable policy is saved.
  fsdp_cpu_ram_efficient_loading: true  # Only rank 0 holds the whole model in host memory.
