# Online DPO of a 7B policy against Prometheus 2.
# The judge has its own GPUs:
# ACCELERATE_CONFIG=configs/accelerate/ddp.yaml scripts/split-gpus.sh 0,1 2,3,4,5,6,7 dpo configs/dpo-gpu.yaml
#
# Memory in GB, calculated and not measured, on any number of GPUs under DDP, for rows of 2,048 tokens:
#   each GPU, training  40 = frozen weights 15 + reference 15 (from round 2) + LoRA with its gradients and AdamW 1
#                             + activations 5 + logits 4
#   each GPU, sampling  at most 40 = weights 15 + vLLM 25
#   host                 30 to merge the LoRA. Each round's model takes 30 on disk.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/ultrafeedback-prompt
dataset_train_split: train
heldout_dataset_name: trl-lib/ultrafeedback-prompt
heldout_split: test
output_dir: runs/dpo-gpu

judge: prometheus-eval/prometheus-7b-v2.0
judge_url: http://127.0.0.1:8000
rubric: helpfulness

rounds: 3
num_generations: 8
max_completion_length: 1024
use_peft: true
lora_target_modules: all-linear
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 5.0e-6

use_vllm: true
vllm_mode: colocate  # A vLLM in each rank, so no GPU and no port of its own.
vllm_gpu_memory_utilization: 0.3
vllm_enable_sleep_mode: true  # It gives its memory back while the policy trains.
vllm_server_port: 8001  # Only for `vllm_mode: server`, whose default is the judge's port.

bf16: true
logging_steps: 4
save_steps: 64
save_total_limit: 3
