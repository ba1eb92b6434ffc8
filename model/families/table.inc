// A row for each `model_type` that loads. Its file in this folder defines read_TYPE.
SFI_FAMILY(granite)
SFI_FAMILY(granitemoe)
SFI_FAMILY(granitemoehybrid)
SFI_FAMILY(llama)
SFI_FAMILY(qwen2)
SFI_FAMILY(qwen3)
SFI_FAMILY(qwen3_moe)
SFI_FAMILY(smollm3)
