"""A tiny random model of each family, with the real checkpoint's layout, configuration, template and marker tokens.

The templates are the real ones that the installed TRL ships, or else are written here in the real ones' form.
"""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from tests.support.tiny import PRICES
from tunery.schemas.models import CatalogEntry

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
OWN_TEMPLATES = Path(__file__).with_name("templates")
VOCABULARY = 320
WINDOW = 16  # short, so that every test's sequences outgrow it
# vLLM's CPU build has no kernel for heads smaller than 32.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@dataclass(frozen=True)
class Tokens:
    """A tokenizer's marker tokens, each list separated by spaces."""

    ends: str  # the tokens that end a turn; the first is `eos_token`
    special: str
    plain: str = ""  # added tokens that are not special, and so stay in decoded text
    bos: str | None = None


@dataclass(frozen=True)
class Row:
    """One kind of checkpoint."""

    like: str  # the real model whose form it has
    network_class: str
    template: str
    tokens: Tokens
    text: dict  # the text model's part of config.json, beyond SIZES
    wrapper: dict = field(default_factory=dict)  # the rest of config.json, if the checkpoint holds a vision tower
    vllm_precision: str = "float32"  # one in which vLLM's CPU build can run it

    @property
    def chat_template(self):
        own = OWN_TEMPLATES / f"{self.template}.jinja"
        return (own if own.exists() else TRL_TEMPLATES / own.name).read_text()


QWEN = Tokens(
    "<|im_end|> <|endoftext|>",
    "<|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>",
)
GEMMA3 = Tokens(
    "<eos> <end_of_turn>", "<start_of_turn> <start_of_image> <end_of_image> <image_soft_token>", "", "<bos>"
)
GEMMA4 = Tokens(
    "<eos> <turn|> <|tool_response>",
    '<|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
    bos="<bos>",
)
MISTRAL = Tokens(
    "</s>",
    "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [ARGS] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [MODEL_SETTINGS] [/MODEL_SETTINGS] [THINK] [/THINK] [IMG]",
    bos="<s>",
)
QWEN3_5_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,  # vLLM's CPU kernel takes only the real size
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
QWEN3_5_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
GEMMA_TEXT = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "tie_word_embeddings": True,
}
GEMMA3_TEXT = GEMMA_TEXT | {"model_type": "gemma3_text", "query_pre_attn_scalar": 48}
GEMMA4_TEXT = GEMMA_TEXT | {"model_type": "gemma4_text", "global_head_dim": 64, "final_logit_softcapping": 30.0}
GEMMA4_TOWER = TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 16}
YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 512,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}

ROWS = {
    "qwen2.5": Row("Qwen2.5-7B-Instruct", "Qwen2ForCausalLM", "qwen2_5", QWEN, {"model_type": "qwen2"}),
    "qwen3": Row("Qwen3-8B", "Qwen3ForCausalLM", "qwen3", QWEN, {"model_type": "qwen3"}),
    "qwen3-moe": Row(
        "Qwen3-30B-A3B",
        "Qwen3MoeForCausalLM",
        "qwen3",
        QWEN,
        EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    ),
    "qwen3.5": Row(
        "Qwen3.5-9B",
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5_think",
        QWEN,
        QWEN3_5_TEXT | {"model_type": "qwen3_5_text"},
        {"model_type": "qwen3_5", "vision_config": QWEN3_5_TOWER},
        vllm_precision="bfloat16",
    ),
    "qwen3.5-moe": Row(
        "Qwen3.5-35B-A3B",
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_think",
        QWEN,
        QWEN3_5_TEXT | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
        {"model_type": "qwen3_5_moe", "vision_config": QWEN3_5_TOWER},
        vllm_precision="bfloat16",
    ),
    "llama3": Row(
        "Llama-3.1-8B-Instruct",
        "LlamaForCausalLM",
        "llama3_1",
        Tokens(
            "<|eot_id|> <|eom_id|> <|end_of_text|>",
            "<|start_header_id|> <|end_header_id|> <|python_tag|>",
            bos="<|begin_of_text|>",
        ),
        {
            "model_type": "llama",
            "rope_theta": 5e5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 1024,
            },
        },
    ),
    "gemma3-text": Row("gemma-3-1b-it", "Gemma3ForCausalLM", "gemma3", GEMMA3, GEMMA3_TEXT),
    "gemma3": Row(
        "gemma-3-4b-it",
        "Gemma3ForConditionalGeneration",
        "gemma3",
        GEMMA3,
        GEMMA3_TEXT | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {
            "model_type": "gemma3",
            "mm_tokens_per_image": 4,
            "vision_config": TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        },
    ),
    "gemma4": Row(
        "gemma-4-E4B-it",
        "Gemma4ForConditionalGeneration",
        "gemma4_v5",
        GEMMA4,
        GEMMA4_TEXT
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY,
        },
        {"model_type": "gemma4", "vision_config": GEMMA4_TOWER},
    ),
    "gemma4-moe": Row(
        "gemma-4-26B-A4B-it",
        "Gemma4ForConditionalGeneration",
        "gemma4_v10",
        GEMMA4,
        GEMMA4_TEXT
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
        {"model_type": "gemma4", "vision_config": GEMMA4_TOWER},
    ),
    "mistral": Row(
        "Mistral-7B-Instruct-v0.3",
        "MistralForCausalLM",
        "mistral_v0_3",
        MISTRAL,
        {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    ),
    "mistral3": Row(
        "Ministral-3-8B-Instruct-2512",
        "Mistral3ForConditionalGeneration",
        "mistral_medium_3_5",
        MISTRAL,
        {
            "model_type": "ministral3",
            "sliding_window": None,
            "rope_parameters": YARN
            | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        },
        {"model_type": "mistral3", "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16}},
    ),
    "phi4": Row(
        "phi-4",
        "Phi3ForCausalLM",
        "phi4",
        Tokens("<|im_end|> <|endoftext|>", "<|im_start|> <|im_sep|>"),
        {"model_type": "phi3", "original_max_position_embeddings": 8192},
    ),
    "phi4-mini": Row(
        "Phi-4-mini-instruct",
        "Phi3ForCausalLM",
        "phi4_mini",
        Tokens(
            "<|endoftext|> <|end|>",
            "<|system|> <|user|> <|assistant|>",
            "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|>",
        ),
        {
            "model_type": "phi3",
            "tie_word_embeddings": True,
            "partial_rotary_factor": 0.75,
            "sliding_window": 262_144,
            "original_max_position_embeddings": 4096,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0] * 12,
                "long_factor": [1.3**at for at in range(12)],
            },
        },
    ),
    "smollm3": Row(
        "SmolLM3-3B",
        "SmolLM3ForCausalLM",
        "smollm3",
        Tokens("<|im_end|>", "<|im_start|>", QWEN.plain),
        {"model_type": "smollm3", "no_rope_layers": [1, 0], "tie_word_embeddings": True},
    ),
    "gpt-oss": Row(
        "gpt-oss-20b",
        "GptOssForCausalLM",
        "gptoss",
        Tokens("<|return|> <|call|> <|endoftext|>", "<|start|> <|end|> <|message|> <|channel|> <|constrain|>"),
        {
            "model_type": "gpt_oss",
            "intermediate_size": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": WINDOW,
            "swiglu_limit": 7.0,
            "rope_theta": 150_000,
            "rope_scaling": YARN | {"truncate": False},
        },
    ),
}


def build(folder, name, **text_changes):
    """Write a row's model, and return a catalog entry for it that says nothing of tools or thinking."""
    import torch
    import transformers

    row = ROWS[name]
    token_ids = write_tokenizer(folder, row)
    text = SIZES | row.text | token_ids | text_changes
    wrapper = row.wrapper | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    config = json.dumps((wrapper if row.wrapper else text) | {"architectures": [row.network_class]}, indent=2)
    (folder / "config.json").write_text(config)
    torch.manual_seed(0)
    network = getattr(transformers, row.network_class)(transformers.AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        for weight in network.parameters():
            if weight.dim() == 1:  # norms and biases start as ones and zeros, which would hide their being skipped
                weight.add_(torch.randn_like(weight), alpha=0.1)
    network.save_pretrained(folder)
    (folder / "config.json").write_text(config)  # in the form that its maker wrote, which saving modernises
    return CatalogEntry(id=f"test/{name}", source=str(folder), context_length=4096, learning_rate=1e-2, prices=PRICES)


def stock_network(folder):
    """Load a model as its users do with plain transformers: in the class that its config.json names."""
    import torch
    import transformers

    (network_class,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, network_class).from_pretrained(folder, dtype=torch.float32)


def save_adapter(entry, folder, seed=0, **options):
    """A random adapter on the layers that a job trains, made by stock PEFT. It clearly changes the model's answers."""
    import peft
    import torch

    from tunery.weights import trained_modules

    torch.manual_seed(seed)
    layers = list(trained_modules(Path(entry.source)))
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 4, "target_modules": layers, "init_lora_weights": False, **options}
    )
    peft.get_peft_model(stock_network(entry.source), config).save_pretrained(str(folder))
    return folder


def write_tokenizer(folder, row):
    """Write a tokenizer over bytes with the row's marker tokens, and return the ids that config.json names."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokens = row.tokens
    ends = tokens.ends.split()
    backend.add_special_tokens([*ends, *tokens.special.split(), *(tokens.bos or "").split(), "<pad>"])
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens.plain.split()])
    backend.add_special_tokens([f"<unused{at}>" for at in range(VOCABULARY - backend.get_vocab_size())])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=ends[0],
        bos_token=tokens.bos,
        pad_token="<pad>",
        chat_template=row.chat_template,
    ).save_pretrained(folder)
    return {
        "eos_token_id": list(map(backend.token_to_id, ends)),
        "bos_token_id": backend.token_to_id(tokens.bos or "<pad>"),
        "pad_token_id": backend.token_to_id("<pad>"),
    }
