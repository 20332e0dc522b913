# Online DPO of a 7B policy against Prometheus 2.
# The judge has its own cards:
# ACCELERATE_CONFIG=configs/accelerate/ddp.yaml scripts/split-gpus.sh 0,1 2,3,4,5,6,7 dpo configs/dpo-gpu.yaml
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

bf16: true
logging_steps: 4
save_steps: 64
save_total_limit: 3
