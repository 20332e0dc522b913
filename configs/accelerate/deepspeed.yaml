# ZeRO stage 2: gradients and the optimizer sharded. Needs `pip install deepspeed`. Pass --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_processes: 2
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
