# GRPO on a laptop, with a checklist for each prompt: congratulate on good news, be sorry about bad news, ask about it,
# and give no advice. The SmolLM2 models can't follow a checklist, so the judge is SmolLM3-3B, which takes 7 GB.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_target_modules: all-linear
dataset_name: configs/data/checklists-train.jsonl
heldout_dataset_name: configs/data/checklists-heldout.jsonl
output_dir: runs/checklists-cpu

judge: HuggingFaceTB/SmolLM3-3B
judge_dtype: bfloat16

max_completion_length: 20
temperature: 0.8
per_device_train_batch_size: 8
steps_per_generation: 2  # A rollout is 16 completions.
num_generations: 4
num_generations_eval: 1
max_steps: 24
lr_scheduler_type: constant
learning_rate: 1.0e-3

use_cpu: true
bf16: false
activation_checkpointing: false
logging_steps: 4
save_steps: 8
save_total_limit: 1
report_to: none
