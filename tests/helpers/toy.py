"""Toy training runs, shared by the tests and the ranks that they start."""

from datasets import Dataset
from peft import LoraConfig

from prometheus_train import PPOConfig, PPOTrainer

QUIET = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "per_device_train_batch_size": 4,
    "max_completion_length": 6,
}
PROMPTS = Dataset.from_dict({"prompt": [f"Question {i}" + " now" * (i % 3) for i in range(64)]})


def even_share(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def ppo(model, folder, reward=even_share, lora=False, dataset=PROMPTS, **settings):
    args = PPOConfig(str(folder), **QUIET | {"learning_rate": 1e-3} | settings)
    peft = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1) if lora else None
    return PPOTrainer(
        model, reward_funcs=reward, args=args, train_dataset=dataset, eval_dataset=dataset.take(4), peft_config=peft
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if entry.get(name) is not None]
