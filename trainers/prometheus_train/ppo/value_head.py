"""A value head on the policy's own trunk."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from prometheus_reward import InputError

NAME = "value_head"
FILE = f"{NAME}.safetensors"


class ValueHead(nn.Linear):
    """A submodule of the policy, so that DDP, FSDP and DeepSpeed treat it like any other.

    Hooks run it inside the policy's forward pass, which is where sharded weights are whole.
    """

    def __init__(self, policy: Any) -> None:
        model = policy.get_base_model() if isinstance(policy, PeftModel) else policy
        like = next(parameter for parameter in policy.parameters() if parameter.requires_grad)
        super().__init__(model.config.get_text_config().hidden_size, 1, device=like.device, dtype=like.dtype)
        self.offset: float | None = None
        """Added to every value. The trainer sets it to the first mean score, which the weights then needn't fit."""
        self._recorded: list[Tensor] | None = None
        model.add_module(NAME, self)
        model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), f"{NAME}.weight", f"{NAME}.bias"}
        model.base_model.register_forward_hook(self._after_trunk)
        policy.register_forward_hook(self._after_policy)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        # At unit length one learning rate suits every model's width and scale. In 16 bits, values would be too coarse.
        with torch.autocast(hidden.device.type, enabled=False):
            features = nn.functional.normalize(hidden.float(), dim=-1)
            return nn.functional.linear(features, self.weight.float(), self.bias.float())[..., 0] + (self.offset or 0)

    @contextmanager
    def recording(self, active: bool = True) -> Iterator[list[Tensor]]:
        """Collects, for each forward pass of the policy, the value before each token but the first."""
        outer, values = self._recorded, list[Tensor]()
        self._recorded = values if active else None
        try:
            yield values
        finally:
            self._recorded = outer

    def _after_trunk(self, trunk: nn.Module, inputs: Any, output: Any) -> None:
        if self._recorded is not None:
            self._recorded.append(self(output.last_hidden_state[:, :-1]))

    def _after_policy(self, policy: nn.Module, inputs: Any, output: Any) -> None:
        if self._recorded and torch.is_grad_enabled():
            output["hidden_states"] = (
                self._recorded[-1],
            )  # DDP and FSDP follow the outputs to find the backward pass.

    def save(self, folder: Path, write: bool) -> None:
        """Every rank must call it, since shards are gathered."""
        whole = {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in self.named_parameters()}
        if write:
            save_file(
                {name: tensor.detach().cpu() for name, tensor in whole.items()},
                folder / FILE,
                {"offset": json.dumps(self.offset)},
            )

    @torch.no_grad()
    def load(self, folder: Path, weights: bool) -> None:
        if not (folder / FILE).exists():
            raise InputError(
                f"{folder} has no {FILE}, so it is no PPO checkpoint. To start from it, pass it as the model."
            )
        with safe_open(folder / FILE, "pt") as file:
            self.offset = json.loads(file.metadata()["offset"])
        for name, tensor in load_file(folder / FILE).items() if weights else ():
            parameter = self.get_parameter(name)
            if isinstance(parameter, DTensor):
                tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
            parameter.copy_(tensor)
