"""In each folder, the exports `direct` and `out` must generate what the checkpoint `model` does."""

import sys

import torch
from transformers import AutoModelForCausalLM


def generate(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    tokens = model.generate(torch.tensor([[40, 41, 42]]), max_new_tokens=16)
    return model.generation_config.get_generation_mode(), tokens.tolist()


for folder in sys.argv[1:]:
    source, *exports = (generate(f"{folder}/{name}") for name in ["model", "direct", "out"])
    assert exports == [source, source], (source, exports)
