# Online DPO on a laptop, on the task of ppo-cpu.yaml: two rounds of sampling, judging and training.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_target_modules: all-linear
dataset_name: configs/data/news-train.jsonl
heldout_dataset_name: configs/data/news-heldout.jsonl
heldout_samples: 2
output_dir: runs/dpo-cpu

judge: HuggingFaceTB/SmolLM2-360M-Instruct
rubric: configs/rubrics/warmth.yaml
feedbacks: 0
layout: response-last

rounds: 2
num_generations: 4
max_completion_length: 20
temperature: 0.8
per_device_train_batch_size: 8
num_train_epochs: 1
learning_rate: 4.0e-4

use_cpu: true
bf16: false
activation_checkpointing: false
logging_steps: 5
save_steps: 5
save_total_limit: 1
report_to: none
