# Prometheus 2 with three critiques teaches a LoRA of itself to give the same distributions in one pass.
#
# Memory in GB, calculated and not measured, for packs of 4,096 tokens. The teacher and the policy have other GPUs.
#   each GPU            19 = frozen weights 15 + LoRA with its gradients and AdamW 1 + activations 3. Logits are few.
#   host                 29 to merge the LoRA
model_name_or_path: prometheus-eval/prometheus-7b-v2.0
dataset_name: trl-lib/ultrafeedback-prompt
dataset_train_split: train
heldout_dataset_name: trl-lib/ultrafeedback-prompt
heldout_split: test
output_dir: runs/distill-gpu

judge: prometheus-eval/prometheus-7b-v2.0
judge_url: http://127.0.0.1:8000
rubric: helpfulness
policy_url: http://127.0.0.1:8001  # The policy that will be trained, under vLLM.
num_generations: 4

use_peft: true
lora_target_modules: all-linear
dtype: bfloat16
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_steps: 20

bf16: true
activation_checkpointing: true
logging_steps: 20
save_steps: 500
save_total_limit: 2
