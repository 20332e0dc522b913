# PPO on a laptop: SmolLM2-135M learns to answer people's news warmly, with SmolLM2-360M as its judge.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_target_modules: all-linear
dataset_name: configs/data/news-train.jsonl
heldout_dataset_name: configs/data/news-heldout.jsonl
heldout_samples: 2
output_dir: runs/ppo-cpu

judge: HuggingFaceTB/SmolLM2-360M-Instruct
rubric: configs/rubrics/warmth.yaml
feedbacks: 0
layout: response-last

# A second opinion from the same model, which gives no reward.
second_rubric: configs/rubrics/relevance.yaml
second_layout: plain  # In Prometheus's wording, this small judge would like warmth under any rubric.
second_discount_appeals: false

max_completion_length: 20
temperature: 0.8
per_device_train_batch_size: 8
steps_per_generation: 2  # A rollout is 16 completions.
num_generations: 4
num_generations_eval: 1
num_iterations: 1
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
