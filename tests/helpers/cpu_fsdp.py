"""accelerate offers FSDP only on accelerators, although torch runs it on CPUs too."""

from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState


def use_fsdp():
    start = AcceleratorState.__init__

    def start_with_fsdp(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.distributed_type = DistributedType.FSDP
        self.fsdp_plugin = plugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    AcceleratorState.__init__ = start_with_fsdp
