"""The engine for a model served by vLLM, and starting such a server."""

from prometheus_reward.engines.vllm import process
from prometheus_reward.engines.vllm.launch import Serving, key_to_listen_on
from prometheus_reward.engines.vllm.vllm_engine import VLLMEngine
