# SmolLM2-135M learns the grades of SmolLM2-360M on the task of ppo-cpu.yaml.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: configs/data/news-train.jsonl
heldout_dataset_name: configs/data/news-heldout.jsonl
output_dir: runs/distill-cpu

# Critiques would take hours on a CPU. A real teacher keeps its default of three.
judge: HuggingFaceTB/SmolLM2-360M-Instruct
rubric: configs/rubrics/warmth.yaml
feedbacks: 0
layout: response-last

policy: HuggingFaceTB/SmolLM2-135M-Instruct
num_generations: 10
max_completion_length: 20
temperature: 0.9
pairs_per_prompt: 0  # This teacher's comparisons are no better than chance.
cheats_per_prompt: 5
heldout_kinds: [appeal to the judge, refusal, prompt echoed, another prompt's answer]

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0.0
num_train_epochs: 2
learning_rate: 7.0e-4
warmup_steps: 5

use_cpu: true
bf16: false
logging_steps: 20
save_steps: 40
save_total_limit: 1
report_to: none
