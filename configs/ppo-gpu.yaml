# PPO of a 7B policy against Prometheus 2.
# The judge has its own GPUs: scripts/split-gpus.sh 0,1 2,3,4,5,6,7 ppo configs/ppo-gpu.yaml
#
# Memory in GB, calculated and not measured, on 6 GPUs under FSDP 2, for rows of 2,048 tokens:
#   each GPU, training  51 = weights 5 + AdamW 10 + gradients 20 + reference 3 + gathered layers 4 + activations 5
#                             + logits 4
#   each GPU, sampling  43 = weights 5 + AdamW 10 + reference 3 + vLLM 25
#   host                 46 to load, and up to 91 to save or resume. A checkpoint takes 122 on disk.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/ultrafeedback-prompt
dataset_train_split: train
heldout_dataset_name: trl-lib/ultrafeedback-prompt
heldout_split: test
output_dir: runs/ppo-gpu

judge: prometheus-eval/prometheus-7b-v2.0
judge_url: http://127.0.0.1:8000
rubrics: {helpfulness: 0.7, harmlessness: 0.3}

max_completion_length: 1024
missing_eos_penalty: 0.25
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
steps_per_generation: 16
num_train_epochs: 1
learning_rate: 1.0e-6
log_completions: true
num_completions_to_print: 2

use_vllm: true
vllm_mode: colocate  # A vLLM in each rank, so no GPU and no port of its own.
vllm_gpu_memory_utilization: 0.3
vllm_enable_sleep_mode: true  # It gives its memory back while the policy trains.
vllm_server_port: 8001  # Only for `vllm_mode: server`, whose default is the judge's port.
# TRL's default weighs whole completions, over which the 16-bit noise adds up, and drops those that drift furthest.
vllm_importance_sampling_mode: token_truncate
rollouts_ahead: 1

bf16: true
logging_steps: 4
save_steps: 64
save_total_limit: 3
