"""The engine for a model served by vLLM, and starting such a server."""

from prometheus_reward.engines.vllm import process
from prometheus_reward.engines.vllm.engine import VLLMEngine
from prometheus_reward.engines.vllm.launch import Serving

__all__ = ["Serving", "VLLMEngine", "process"]
