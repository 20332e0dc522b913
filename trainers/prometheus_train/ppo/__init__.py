"""PPO on the `GRPOTrainer` of TRL."""
