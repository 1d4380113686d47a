"""Prints what the Hub's reader makes of the cards in the folders `model` and `out`."""

import json

from huggingface_hub import ModelCard

folders = ["model", "out"]
print(json.dumps({name: ModelCard.load(f"{name}/README.md").data.to_dict() for name in folders}))
