"""Has PyPI's ternary-qat train and save a stand-in, and records what that trainer computes for it.

python testdata/make/qat.py corpus.txt testdata     # the corpus of make.py
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from make import PROMPT
from recipes import CONTEXT, VOCABULARY
from ternary import TernaryConfig, swap_linear, ternarize_weight

NAME = "ternary-qat"


def train(model: Any, ids: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    windows = ids.unfold(0, 128, 1)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (8,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def record(root: Path, words: Any, group: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(root / NAME, dtype=torch.float32)
    swap_linear(model, TernaryConfig(group))
    ids = words.encode(PROMPT)
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    signs = torch.cat([ternarize_weight(weight, group).sign().ravel() for weight in matrices])
    expected = {
        "computed_by": f"ternary-qat 0.1.5 in transformers {transformers.__version__}",
        "prompt": PROMPT,
        "token_ids": ids,
        "negative_count": int((signs < 0).sum()),
        "zero_count": int((signs == 0).sum()),
        "positive_count": int((signs > 0).sum()),
    }
    (root / "expected").mkdir(exist_ok=True)
    (root / "expected" / f"{NAME}.json").write_text(json.dumps(expected) + "\n")
    np.save(root / "expected" / f"{NAME}.npy", model(torch.tensor([ids])).logits[0].numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("root", type=Path)
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    torch.manual_seed(0)
    # The tokenizer is the Bonsai stand-in's.
    base = Path(__file__).parents[1] / "bonsai"
    words = transformers.AutoTokenizer.from_pretrained(base)
    verses = re.findall(r"^ +\d+ (.*)$", options.corpus.read_text(), re.MULTILINE)
    chapters = ["\n".join(verses[i : i + 8]) for i in range(0, len(verses), 24)]
    ids = torch.tensor([token for chapter in words(chapters).input_ids for token in chapter])

    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=options.group,
        num_hidden_layers=2,
        num_attention_heads=options.group // 64,
        num_key_value_heads=1,
        head_dim=64,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        bos_token_id=words.bos_token_id,
        eos_token_id=[words.eos_token_id, words.convert_tokens_to_ids("<|im_end|>")],
    )
    model = transformers.Qwen3ForCausalLM(config)
    swap_linear(model, TernaryConfig(options.group))
    train(model, ids, options.steps)
    model.to(torch.bfloat16).save_pretrained(options.root / NAME)
    for file in base.glob("tokenizer*"):
        shutil.copyfile(file, options.root / NAME / file.name)
    record(options.root, words, options.group)


if __name__ == "__main__":
    main()
