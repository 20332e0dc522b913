# GRPO of a 7B policy on win rates within each group. It ends with the win rate against the starting policy.
# The judge has its own cards: scripts/split-gpus.sh 0,1 2,3,4,5,6,7 grpo configs/grpo-gpu.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/ultrafeedback-prompt
dataset_train_split: train
heldout_dataset_name: trl-lib/ultrafeedback-prompt
heldout_split: test
output_dir: runs/grpo-gpu

judge: prometheus-eval/prometheus-7b-v2.0
judge_url: http://127.0.0.1:8000
rubric: helpfulness
method: pairwise

max_completion_length: 768
missing_eos_penalty: 0.25
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
steps_per_generation: 16
num_train_epochs: 1
learning_rate: 1.0e-6
log_completions: true
num_completions_to_print: 2
num_generations: 4
scale_rewards: batch

bf16: true
logging_steps: 4
save_steps: 64
save_total_limit: 3
