"""Plain transformers and PEFT, as the authority on what a served adapter should say."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


def assert_served_like_peft(tenant, model, base, messages, folder, download=True):
    """Without `download`, the folder already holds the adapter to compare with."""
    reply = tenant.openai.chat.completions.create(
        model=model,
        messages=messages,
        temperature=0,
        max_tokens=12,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    choice = reply.choices[0]
    prompt = AutoTokenizer.from_pretrained(base).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    peft = PeftModel.from_pretrained(network, str(tenant.sdk.adapters.download(model, folder) if download else folder))

    def logprobs():
        with torch.no_grad():
            logits = peft(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(logits)), choice.token_ids].tolist()

    served = [entry.logprob for entry in choice.logprobs.content]
    assert reply.prompt_token_ids == prompt
    assert served == pytest.approx(logprobs(), abs=1e-3)
    with peft.disable_adapter():
        assert served != pytest.approx(logprobs(), abs=0.05)
