"""Makes `dense-blocks.json`: a row of random bytes in each dense block type, with its values.

The values are gguf-py's, or for ik_llama.cpp's types those of its own `dequantize_row_*`. The
committed file is from llama.cpp's gguf-py at f5e6915c and ik_llama.cpp at 8337e4cd.

Usage: make_blocks.py IK_LLAMA_CPP_GGML_LIBRARY
"""

import ctypes
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np

COLUMNS = 256
LLAMA_CPP = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ3_S",
    "IQ4_XS",
    "MXFP4",
    "NVFP4",
]
# Each type's id, and the bytes of a row.
IK_LLAMA_CPP = {
    "Q6_0": (133, 208),
    "IQ2_K": (137, 76),
    "IQ3_K": (138, 110),
    "IQ4_K": (139, 144),
    "IQ5_K": (140, 176),
    "IQ6_K": (141, 212),
    "IQ4_KS": (144, 140),
    "IQ2_KS": (145, 72),
    "IQ5_KS": (152, 172),
    "IQ3_KS": (156, 104),
    "IQ4_KSS": (146, 132),
    "IQ2_KL": (157, 88),
    "IQ1_KT": (158, 60),
    "IQ2_KT": (153, 72),
    "IQ3_KT": (154, 104),
    "IQ4_KT": (155, 132),
}


def decode_with_ik(name: str, row: np.ndarray) -> np.ndarray:
    values = np.zeros(COLUMNS, "f4")
    function = getattr(ctypes.CDLL(sys.argv[1]), f"dequantize_row_{name.lower()}")
    function(row.ctypes, values.ctypes, ctypes.c_int64(COLUMNS))
    return values


def case(type_id: int, size: int, decode: Callable[[np.ndarray], np.ndarray]) -> dict[str, object]:
    random = np.random.default_rng(type_id)
    while True:
        row = random.integers(0, 256, size, "u1")
        with np.errstate(all="ignore"):
            values = decode(row).astype("<f4")
        if np.isfinite(values).all():
            values_hex = values.tobytes().hex()
            return {"type_id": type_id, "hex": row.tobytes().hex(), "values_hex": values_hex}


def main() -> None:
    cases = []
    for kind in (gguf.GGMLQuantizationType[name] for name in LLAMA_CPP):
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = COLUMNS // block * block_bytes
        cases.append(case(int(kind), size, partial(gguf.dequantize, qtype=kind)))
    for name, (type_id, size) in IK_LLAMA_CPP.items():
        cases.append(case(type_id, size, partial(decode_with_ik, name)))
    Path(__file__).with_name("dense-blocks.json").write_text(json.dumps(cases, indent=0) + "\n")


if __name__ == "__main__":
    main()
