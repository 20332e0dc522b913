"""PPO's value function: a linear layer on the policy's last hidden states."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import find_device
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from prometheus_reward import InputError
from prometheus_train.internals import leave_out_when_saving

NAME = "value_head"
_FILE = f"{NAME}.safetensors"


class ValueHead(nn.Linear):
    """A value function that is a submodule of the policy, so that DDP, FSDP and DeepSpeed treat it like any other.

    Hooks run it inside the policy's forward pass, which is where sharded weights are whole.
    """

    def __init__(self, policy: Any) -> None:
        model = policy.get_base_model() if isinstance(policy, PeftModel) else policy
        trained = next(parameter for parameter in policy.parameters() if parameter.requires_grad)
        super().__init__(model.config.get_text_config().hidden_size, 1, device=trained.device, dtype=trained.dtype)
        self.offset: float | None = None
        """A constant added to every value. It is the first mean score, which the weights then needn't learn."""
        self._recorded: list[Tensor] | None = None
        model.add_module(NAME, self)
        leave_out_when_saving(model, f"{NAME}.weight", f"{NAME}.bias")
        model.base_model.register_forward_hook(self._after_trunk)
        policy.register_forward_hook(self._after_policy, with_kwargs=True)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        # At unit length one learning rate suits every model's width and scale. In 16 bits, values would be too coarse.
        with torch.autocast(hidden.device.type, enabled=False):
            features = nn.functional.normalize(hidden.float(), dim=-1)
            # If the policy is spread over GPUs, the head's few weights go to the last layer's.
            weight, bias = self.weight.to(features), self.bias.to(features)
            return nn.functional.linear(features, weight, bias)[..., 0] + (self.offset or 0)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yield a list to which each forward pass of the policy adds the value before every token but the first."""
        outer = self._recorded
        values: list[Tensor] = []
        self._recorded = values
        try:
            yield values
        finally:
            self._recorded = outer

    def _after_trunk(self, trunk: nn.Module, inputs: Any, output: Any) -> None:
        if self._recorded is not None:
            self._recorded.append(self(output.last_hidden_state[:, :-1]))

    def _after_policy(self, policy: nn.Module, inputs: Any, named_inputs: Any, output: Any) -> None:
        if not self._recorded:
            return
        self._recorded[-1] = self._recorded[-1].to(find_device([inputs, named_inputs]))  # This is the batch's GPU.
        if torch.is_grad_enabled():
            # DDP and FSDP follow the policy's outputs to find the backward pass, so the values must be among them.
            output["hidden_states"] = (self._recorded[-1],)

    def save(self, folder: Path, write: bool) -> None:
        """Gather the weights, and save them with the offset if `write` is set. Every rank must call it."""
        weights = {}
        for name, parameter in self.named_parameters():
            unsharded = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
            weights[name] = unsharded.detach().cpu()
        if write:
            save_file(weights, folder / _FILE, metadata={"offset": json.dumps(self.offset)})

    @torch.no_grad()
    def load(self, folder: Path, weights: bool) -> None:
        """Restore the offset, and the weights too if `weights` is set."""
        if not (folder / _FILE).exists():
            raise InputError(
                f"{folder} has no {_FILE}, so it is no PPO checkpoint. To start from it, pass it as the model."
            )
        with safe_open(folder / _FILE, "pt") as file:
            self.offset = json.loads(file.metadata()["offset"])
        if not weights:
            return
        for name, tensor in load_file(folder / _FILE).items():
            parameter = self.get_parameter(name)
            if isinstance(parameter, DTensor):
                tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
            parameter.copy_(tensor)
