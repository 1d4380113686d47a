"""What other people's code makes of a checkpoint. Calls the function named first, prints JSON."""

import json
import sys
from pathlib import Path

import torch

FOLDER = Path("model")


def resave(form: str) -> None:
    path = FOLDER / "pytorch_model.bin"
    tensors = torch.load(path)
    if form == "views":
        # Matrices become transposed views, and vectors slices of a larger storage.
        tensors = {
            name: t.T.contiguous().T if t.dim() == 2 else torch.cat([t, t])[len(t) :]
            for name, t in tensors.items()
        }
    if form == "shards":
        path.unlink()
        files = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(tensors)}
        for file in set(files.values()):
            torch.save({n: t for n, t in tensors.items() if files[n] == file}, FOLDER / file)
        (FOLDER / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=form != "legacy")


def encode(text: str) -> list[int]:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(FOLDER).encode(text)


def encode_and_prompt(text: str, *folders: str) -> list[list[list[int]]]:
    """For each folder, the ids of `text` and those of a short conversation."""
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": "hi"}]
    return [
        [t.encode(text), t.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]]
        for t in map(AutoTokenizer.from_pretrained, folders)
    ]


def save_random(graph: str, settings: str, text: str) -> list[int]:
    """Saves a dense model and the tokenizer anew, and their logits for `text` as `truth.npy`."""
    import numpy as np
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{graph}Config")(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        # Large enough for attention, and so for rope, to matter.
        initializer_range=0.15,
        **json.loads(settings),
    )
    model = getattr(transformers, f"{graph}ForCausalLM")(config)
    words = transformers.AutoTokenizer.from_pretrained(FOLDER)
    model.save_pretrained("saved", max_shard_size="100KB")
    words.save_pretrained("saved")
    ids = transformers.AutoTokenizer.from_pretrained("saved").encode(text)
    np.save("truth.npy", model(torch.tensor([ids])).logits[0].detach().numpy())
    return ids


def answer(repository: str, question: str) -> dict[str, object]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = AutoTokenizer.from_pretrained(repository)
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    chat = [{"role": "user", "content": question}]
    inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, len(prompt) :]
    return {"prompt_token_ids": prompt, "text": words.decode(ids, skip_special_tokens=True)}


def count_equal_trits(repository: str, file: str) -> int:
    """The number of projections whose signs in a Llama GGUF are NumPy's absmean trits."""
    import gguf
    import numpy as np
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    equal = 0
    for name, tensor in model.state_dict().items():
        if "_proj" not in name:
            continue
        weight = tensor.numpy()
        mean = np.float32(max(np.abs(weight).mean(dtype=np.float64), 1e-5))
        trits = np.clip(np.round(weight * (np.float32(1) / mean)), -1, 1)
        if "q_proj" in name or "k_proj" in name:
            heads = trits.reshape(-1, 2, model.config.head_dim // 2, weight.shape[1])
            trits = heads.swapaxes(1, 2).reshape(weight.shape)
        equal += np.array_equal(np.sign(stored[names.get_name(name, (".weight",))]), trits)
    return equal


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
