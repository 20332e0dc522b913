"""Sending a policy's weights to vLLM under FSDP 2."""

from typing import Any

from torch.distributed.fsdp import FSDPModule


class VLLMWeights:
    """A mixin for TRL's online trainers, which expect every weight to be sharded when they send it to vLLM.

    FSDP keeps the last layers whole from a forward pass to its backward pass. The old-policy pass and evaluation have
    no backward pass, so sampling after either would fail.
    """

    def _generate(self: Any, prompts: list[Any]) -> Any:
        if self.use_vllm:
            for module in self.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return super()._generate(prompts)  # type: ignore[misc]
