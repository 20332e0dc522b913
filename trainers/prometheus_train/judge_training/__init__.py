"""The commands that build a judge: synthesize its data, fine-tune experts, merge them, and distil the result."""
