"""Stores trained weights and their config as each family's authors do."""

import json
from pathlib import Path
from typing import Any

import torch
from recipes import MINICPM, Recipe
from rules import RULES, clip_values
from safetensors.torch import save_file
from torch import Tensor
from transformers.integrations.bitnet import pack_weights

Tensors = dict[str, Tensor]


def store(recipe: Recipe, name: str, master: Tensor) -> tuple[Tensors, Tensor]:
    """The tensors that hold one ternary weight, and the values that they stand for."""
    dtype = getattr(torch, recipe.dtype)
    master = master.to(dtype).float()
    trits, scales = RULES[recipe.rule](master, name)
    if recipe.storage == "master":
        stored = {name: master.to(dtype)}
        if recipe.rule == "clip":
            stored[f"{name}_clip_val"] = clip_values(master).to(dtype)
        return stored, trits * scales
    if recipe.storage == "packed":
        multiplies = "linear_class" in recipe.published["quantization_config"]
        scale = (scales[0, :1] if multiplies else 1 / scales[0, :1]).to(dtype)
        stored = {name: pack_weights(trits.to(torch.int8)), f"{name}_scale": scale}
        return stored, trits * scale.float() if multiplies else trits / scale.float()
    values = (trits * scales).to(dtype)
    if recipe.storage == "mlx":
        codes = (trits + 1).long().reshape(len(trits), -1, 16)
        words = (codes << torch.arange(0, 32, 2)).sum(-1).to(torch.uint32)
        scales, stem = scales[:, ::128].to(dtype), name.removesuffix("weight")
        return {name: words, f"{stem}scales": scales, f"{stem}biases": -scales}, values.float()
    return {name: values}, values.float()


def experts_apart(tensors: Tensors) -> Tensors:
    apart = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith("experts"):
            apart[name] = tensor
            continue
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, expert in enumerate(tensor):
            for part, rows in zip(kinds, expert.chunk(len(kinds)), strict=True):
                apart[f"{stem}.{index}.{part}.weight"] = rows
    return apart


def onebit_names(tensors: Tensors, head_size: int) -> Tensors:
    renamed = {
        name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm"): t
        for name, t in tensors.items()
    }
    frequencies = 1e4 ** -(torch.arange(0, head_size, 2) / head_size)
    for layer in range(2):
        renamed[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = frequencies
    return renamed


def write_tensors(recipe: Recipe, tensors: Tensors, folder: Path) -> None:
    if recipe.container != "fused":
        tensors = experts_apart(tensors)
    if recipe.name == "onebit":
        tensors = onebit_names(tensors, recipe.shape[4])
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    if recipe.container == "pickle":
        # torch.save keeps a tied head, as a second view of the embedding.
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        torch.save(tensors, folder / "pytorch_model.bin")
    elif recipe.container == "shards":
        files = {n: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, n in enumerate(tensors)}
        for file in set(files.values()):
            shard = {name: tensors[name] for name in files if files[name] == file}
            save_file(shard, folder / file, {"format": "pt"})
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1) + "\n")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_config(recipe: Recipe, config: dict[str, Any], folder: Path) -> None:
    config = {**config, "architectures": [f"{recipe.graph}ForCausalLM"], "dtype": recipe.dtype}
    for granite_only in (*MINICPM, "attention_multiplier"):
        config.pop(granite_only, None)
    if recipe.transformers_4:
        del config["transformers_version"]
        config["torch_dtype"] = config.pop("dtype")
        rope = dict(config.pop("rope_parameters"))
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if "num_local_experts" in config:
            config["num_experts"] = config.pop("num_local_experts")
    text = json.dumps({**config, **recipe.published}, indent=1)
    if recipe.name == "llama3":
        # The published config has this key twice.
        text = text.replace("{", '{\n "quantization_config": {},', 1)
    (folder / "config.json").write_text(text + "\n")
