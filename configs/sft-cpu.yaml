# Joint training on what synthesize-cpu.yaml wrote. Pass an empty value for either dataset to train one expert.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
feedback_dataset: runs/synthesize-cpu/feedback-train.jsonl
preference_dataset: runs/synthesize-cpu/preference-train.jsonl
output_dir: runs/sft-cpu
use_peft: true
lora_target_modules: all-linear

per_device_train_batch_size: 2
num_train_epochs: 1
learning_rate: 5.0e-4

use_cpu: true
bf16: false
activation_checkpointing: false
logging_steps: 5
report_to: none
