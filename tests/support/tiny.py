"""A random two-layer model over bytes, built on the spot."""

from tunery.schemas.models import CatalogEntry, Prices

# The same text as the tokenizer's own template, unless there are tools or thinking is on.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role + '\\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)
END, SECOND_END, START = 256, 257, 258
PRICES = Prices(input_tokens=1_500_000, output_tokens=4_000_000, training_seconds=100_000_000)


def build(folder, architecture="llama", head_size=8, **options):
    import torch
    import transformers

    from tunery.runner.random_model import write_tokenizer

    write_tokenizer(folder)
    sizes = {
        "vocab_size": 259,
        "hidden_size": 4 * head_size,
        "intermediate_size": 8 * head_size,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head_size,
        "max_position_embeddings": 8192,
        "initializer_range": 0.2,
    }
    token_ids = {"bos_token_id": START, "pad_token_id": END, "eos_token_id": [END, SECOND_END]}
    config = transformers.AutoConfig.for_model(architecture, **sizes | token_ids | options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return CatalogEntry(id="test/tiny", source=str(folder), context_length=256, learning_rate=1e-2, prices=PRICES)


def save_adapter(entry, folder, seed=0, **options):
    """A random adapter that clearly changes the model's answers."""
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})
    network = transformers.AutoModelForCausalLM.from_pretrained(entry.source)
    peft.get_peft_model(network, config).save_pretrained(str(folder))
    return folder


def teach_adapter(entry, folder, lessons, mean_loss=0):
    """An adapter that has each answer by heart. A lesson is (messages, template options, answer).

    Lessons that disagree cannot all be had by heart, and need a `mean_loss` to stop at.
    """
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(entry.source)
    examples = []
    for messages, options, answer in lessons:
        template = {"chat_template": entry.chat_template, "add_generation_prompt": True, **options}
        prompt = tokenizer.apply_chat_template(messages, **template)["input_ids"]
        examples.append((prompt, [*tokenizer.encode(answer), END]))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=32, lora_alpha=64, target_modules="all-linear")
    network = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(entry.source), config)
    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], 3e-3)
    for _ in range(300):
        logits = [network(torch.tensor([p + a[:-1]]), logits_to_keep=len(a)).logits[0] for p, a in examples]
        targets = torch.tensor([token for _, answer in examples for token in answer])
        losses = torch.nn.functional.cross_entropy(torch.cat(logits), targets, reduction="none")
        if losses.max() < 0.1 or losses.mean() < mean_loss:
            network.save_pretrained(str(folder))
            return folder
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    raise AssertionError("the adapter did not learn its lessons")


def scale_adapter(folder, factor):
    from safetensors.torch import load_file, save_file

    path = folder / "adapter_model.safetensors"
    save_file({name: t * (factor if "lora_B" in name else 1) for name, t in load_file(path).items()}, path)
    return folder
