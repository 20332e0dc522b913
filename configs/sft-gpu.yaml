# The grading expert of Prometheus 2 7B, with the settings of its makers' recipe. For the comparing expert, pass:
#   --feedback_dataset "" --preference_dataset prometheus-eval/Preference-Collection --output_dir runs/pairwise
#
# Memory in GB, calculated and not measured, for rows of 4,096 tokens. One 80 GB GPU is too small.
#   one process          135 over all its GPUs = weights 29 + AdamW 58 + gradients 29 + activations 15 + logits 4
#   8 GPUs, FSDP 2      45 on each = weights 4 + AdamW 7 + gradients 18 + gathered layers 2 + activations 10 + logits 4
#   host, FSDP 2         29 to load, and up to 87 to save or resume. A checkpoint takes 116 on disk.
model_name_or_path: mistralai/Mistral-7B-Instruct-v0.2
feedback_dataset: prometheus-eval/Feedback-Collection
dataset_train_split: train
output_dir: runs/direct

max_length: 4096
# The batch is 64: 4 rows on each GPU, and GPUs x gradient_accumulation_steps = 16. With 8 GPUs, set it to 2.
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
num_train_epochs: 1
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.1

bf16: true
logging_steps: 20
save_steps: 500
save_total_limit: 2
