"""Makes the GGUF files in this folder with other people's programs only.

llama.cpp's converter writes a stand-in as floats, and each format's own quantizer packs that.
`dense.json` holds what gguf-py makes of the first rows of their embeddings and heads, and
`perplexity.json` what transformers makes of `ruth.txt` (Ruth 1, King James Version).

The committed files are from llama.cpp's converter at f5e6915c, its quantizer of release b9222,
ik_llama.cpp's at 8337e4cd, and transformers 5.17.0.

Usage: make.py LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES IK_LLAMA_CPP_BINARIES
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers

HERE = Path(__file__).resolve().parent

# The converter names a pre-tokenizer by a hash of the vocabulary, and has not seen the stand-ins'.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "falcon"
runpy.run_path(sys.argv.pop(1) + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def quantize(
    source: Path, binaries: Path, model: str, kind: str, embedding: str, head: str
) -> Path:
    output = HERE / f"{model}-{kind}.gguf"
    with tempfile.TemporaryDirectory() as folder:
        floats = Path(folder) / "floats.gguf"
        convert = [sys.executable, "-c", CONVERT, str(source), str(HERE.parent / model)]
        subprocess.run([*convert, "--no-lazy", "--outtype", "f32", "--outfile", floats], check=True)
        types = ["--token-embedding-type", embedding, "--output-tensor-type", head]
        command = [str(binaries / "llama-quantize"), "--pure", *types, str(floats), str(output)]
        subprocess.run([*command, kind], check=True)
    return output


def dense_rows(file: Path, name: str) -> dict[str, object]:
    tensor = next(t for t in gguf.GGUFReader(file).tensors if t.name == name)
    values = gguf.dequantize(tensor.data[:2], tensor.tensor_type)
    return {
        "type_id": int(tensor.tensor_type),
        "hex": tensor.data[:2].tobytes().hex(),
        "values_hex": values.astype("<f4").tobytes().hex(),
        "q8_0_hex": gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0).tobytes().hex(),
    }


@torch.no_grad()
def perplexity(model: str, context: int = 128) -> float:
    """As llama-perplexity counts it: over the second half of each window, behind a fresh BOS."""
    folder = HERE.parent / model
    words = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.nn.Module.float(network)
    ids = torch.tensor(words.encode((HERE / "ruth.txt").read_text().removesuffix("\n")))
    windows = ids.unfold(0, context, context).clone()
    if ids[0] == words.bos_token_id:
        windows[:, 0] = ids[0]
    logits = network(windows).logits[:, context // 2 : -1]
    loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, context // 2 + 1 :])
    return float(loss.exp())


def main() -> None:
    source, llama, ik = map(Path, sys.argv[1:])
    tq1 = quantize(source, llama, "falcon3", "TQ1_0", "q4_K", "q6_K")
    tq2 = quantize(source, llama, "falcon3", "TQ2_0", "q8_0", "q6_K")
    for kind in ["IQ2_BN", "IQ1_BN", "IQ2_BN_R4"]:
        quantize(source, ik, "paretoq", kind, "f16", "f16")
    rows = [(tq1, "token_embd.weight"), (tq1, "output.weight"), (tq2, "token_embd.weight")]
    (HERE / "dense.json").write_text(json.dumps([dense_rows(*row) for row in rows], indent=0))
    torch.compiler.set_stance("force_eager")
    perplexities = {model: perplexity(model) for model in ["bitnet", "falcon3", "llama3"]}
    (HERE / "perplexity.json").write_text(json.dumps(perplexities) + "\n")


if __name__ == "__main__":
    main()
