"""The judge's reward for other trainers than TRL's: `verl`, `verl_manager` and `openrlhf`. Import each by its name."""
