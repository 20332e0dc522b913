"""Tiny models with random weights, and a tokenizer to go with them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from prometheus_reward.prompts import PUBLISHED

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MIXED_LAYERS = ["sliding_attention", "full_attention"]
# Low enough to change the results. Of transformers' attentions on a CPU, only the eager one applies the cap.
_TIGHT_CAPS = {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0, "attn_implementation": "eager"}
SHAPES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 12}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3-window": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 12}),
    "gemma": ("gemma", {"head_dim": 8}),
    "gemma3": ("gemma3_text", {"head_dim": 8, "sliding_window": 12, "layer_types": _MIXED_LAYERS}),
    "granite": ("granite", {"attention_multiplier": 0.4, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "olmo": ("olmo", {"clip_qkv": 1.0}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"sliding_window": 12, "layer_types": _MIXED_LAYERS}),
    "phi": ("phi", {"num_key_value_heads": 4}),
    "phi3": ("phi3", {"sliding_window": 12}),
    "gemma2": ("gemma2", {"head_dim": 8, "sliding_window": 12, **_TIGHT_CAPS}),
    "gpt2": ("gpt2", {}),
}


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    corpus = []
    for format_ in (PUBLISHED.grading, PUBLISHED.comparing):
        corpus += [format_.system, format_.opening_with_reference, format_.closing]
        corpus += [section.around("") for section in format_.sections]
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=640, special_tokens=specials, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator([*corpus, " A B" * 20], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def model(shape="llama", seed=0, **overrides):
    kind, options = SHAPES[shape]
    settings = {
        "vocab_size": len(tokenizer()),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2 if shape == "llama" else 4,
        "num_key_value_heads": 1 if shape == "llama" else 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.08,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **settings | options | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, shape="llama", seed=0, **overrides):
    model(shape, seed, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
