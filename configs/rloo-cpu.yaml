# RLOO on a laptop, on the task of ppo-cpu.yaml.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_target_modules: all-linear
dataset_name: configs/data/news-train.jsonl
heldout_dataset_name: configs/data/news-heldout.jsonl
heldout_samples: 2
output_dir: runs/rloo-cpu

judge: HuggingFaceTB/SmolLM2-360M-Instruct
rubric: configs/rubrics/warmth.yaml
feedbacks: 0
layout: response-last

max_completion_length: 20
temperature: 0.8
per_device_train_batch_size: 8
steps_per_generation: 2  # A rollout is 16 completions.
num_generations: 4
num_generations_eval: 1
max_steps: 32
lr_scheduler_type: constant
learning_rate: 8.0e-4

use_cpu: true
bf16: false
activation_checkpointing: false
logging_steps: 8
save_steps: 8
save_total_limit: 1
report_to: none
