"""Families with windowed or DeltaNet layers: their published settings, at a smaller size."""

from support.gpt_oss import make_every_part_matter
from support.models import space_out_routers, write_random_model

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 64.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
HYBRID = {
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
EXPERTS = HYBRID | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
# Each entry starts with its `model_type`.
STATEFUL = {
    "mistral": {"sliding_window": 300},
    "mistral without a window": {"sliding_window": None},
    "ministral3": {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 128, "llama_4_scaling_beta": 0.3},
    },
    "gemma3_text": {
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "head_dim": 256,
        "sliding_window": 100,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt_oss": {
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000,
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 256,
        },
    },
    "qwen3_5_text": HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": EXPERTS,
    "qwen3_next": EXPERTS | {"norm_topk_prob": False},
}


def write_stateful(folder, family, **changes):
    settings = STATEFUL[family] | {"num_key_value_heads": 2, "pad_token_id": None} | changes
    write_random_model(folder, family.split()[0], **settings)
    if count := settings.get("num_experts"):
        space_out_routers(folder, count)
    if family == "gpt_oss":
        make_every_part_matter(folder, settings["num_local_experts"])
    return folder
