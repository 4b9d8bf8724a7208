"""gpt-oss: a mixture of experts, whose attention has sinks, and a sliding window in every other layer.

The experts and their router are not trained.
"""

from tunery.families.family import ATTENTION, TEXT_ONLY, Family
from tunery.families.formats.harmony import HARMONY

FAMILY = Family(
    name="gpt-oss",
    model_types={"gpt_oss": TEXT_ONLY},
    lora_layers=ATTENTION,
    chat_formats=(HARMONY,),
    vllm_options={"middleware": "tunery_plain_chat.PlainChat"},
    vllm_attention_backends={12: "TRITON_ATTN"},  # there vLLM would choose FlashInfer for the sinks, which needs nvcc
)
