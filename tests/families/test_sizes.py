import json
from pathlib import Path

import pytest

from tests.support.families import ROWS, build
from tunery.engine.model import load_model
from tunery.memory.dimensions import Dimensions
from tunery.weights import trained_modules


@pytest.mark.parametrize("name", ROWS)
def test_the_sizes_read_from_a_config_are_those_of_the_loaded_model(family_entry, name):
    import torch

    entry = family_entry(name)
    folder = Path(entry.source)
    sizes = Dimensions.read(folder)
    network = load_model(entry).network
    matrices = sum(weight.numel() for weight in network.parameters() if weight.dim() > 1)
    assert sizes.weights == pytest.approx(matrices, rel=0.01)
    assert sizes.adapter_weights(1) == sum(map(sum, trained_modules(folder).values()))
    with torch.no_grad():
        cache = network(input_ids=torch.tensor([[1]]), use_cache=True).past_key_values
    with_keys = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert sizes.totals.cached == sum(layer.keys.numel() + layer.values.numel() for layer in with_keys)


def test_mistral_small_has_its_own_output_head_though_its_config_does_not_say_so(tmp_path):
    entry = build(tmp_path, "mistral3", tie_word_embeddings=False)
    config = json.loads((tmp_path / "config.json").read_bytes())
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    network = load_model(entry).network
    assert not network.lm_head.weight.equal(network.get_input_embeddings().weight)
    assert not Dimensions.read(tmp_path).tied
