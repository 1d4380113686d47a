"""Saves one tiny model as several trainers do, and counts the trits that absmean makes of it.

python testdata/upstream/make_trainer.py testdata/upstream/trainer
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn


def counts(weight: torch.Tensor) -> list[int]:
    trits = (weight * (1 / weight.abs().mean())).round().clamp(-1, 1)
    return [int((trits == trit).sum()) for trit in (-1, 0, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    block = nn.ModuleDict(
        {"norm": nn.LayerNorm(32), "Wq": nn.Linear(32, 8), "local": nn.Conv1d(8, 8, 5, groups=8)}
    )
    block.register_buffer("causal_mask", torch.ones(4, 4).tril())
    model = nn.ModuleDict({"embed": nn.Embedding(6, 32), "blocks": nn.ModuleList([block])})
    optimizer = torch.optim.AdamW(model.parameters())
    torch.stack([weight.square().sum() for weight in model.parameters()]).sum().backward()
    optimizer.step()
    weights, moments = model.state_dict(), optimizer.state_dict()
    other = {name: -weight for name, weight in weights.items()}
    settings = argparse.Namespace(rate=0.001, folder=Path("runs"))
    random_state = torch.zeros(8, dtype=torch.uint8)

    files = {
        "flat.pth": {**weights, "step": 1, "rng_state": random_state},
        "lightning.ckpt": {
            "epoch": 1,
            "state_dict": weights,
            "optimizer_states": [moments],
            "hyper_parameters": settings,
        },
        "script.pt": {"model": weights, "averaged": other, "adam": moments, "args": settings},
        "nested.pt": {"run": {"student": weights, "adam": moments}, "losses": torch.ones(3)},
        "two-parts.pt": {"model": weights, "head": {"weight": torch.randn(6, 32)}},
        "two-models.pt": {"student": weights, "teacher": other},
    }
    for name, content in files.items():
        torch.save(content, folder / name)
    state = {"optimizer.embed.weight.exp_avg": moments["state"][0]["exp_avg"]}
    save_file({**weights, **state}, folder / "state.safetensors")
    matrices = {name: counts(w) for name, w in model.named_parameters() if w.ndim > 1}
    (folder / "counts.json").write_text(json.dumps(matrices) + "\n")


if __name__ == "__main__":
    main()
