"""Reads two GGUF files of one model with gguf-py, and fails unless their weights agree.

BITCOS is decoded here from docs/formats.md alone.
"""

import sys

import gguf
import numpy as np
from numpy.typing import NDArray

# The relative error that a type may have.
TOLERANCE = {"Q8_0": 0.007, "Q6_K": 0.022}


def read(path: str) -> dict[str, tuple[NDArray[np.float32], float]]:
    reader = gguf.GGUFReader(path)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    keys = ["tensors", "columns", "group_columns", "group_rows"]
    lists = [field.contents() for key in keys if (field := reader.get_field(f"bitcos.{key}"))]
    weights = {}
    for name, columns, group_columns, group_rows in zip(*lists, strict=True):
        presence, signs, scales = (
            stored.pop(f"{name}.{part}") for part in ["presence", "signs", "scales"]
        )
        bits = np.unpackbits(presence.data.view(np.uint8), axis=-1, bitorder="little")
        present = bits.reshape(-1, bits.shape[-1])[:, :columns].astype(bool)
        negative = np.unpackbits(signs.data.view(np.uint8), bitorder="little")[: present.sum()]
        trits = np.zeros(present.shape, np.float32)
        trits[present] = 1.0 - 2.0 * negative
        grid = gguf.dequantize(scales.data, scales.tensor_type)
        row, column = np.indices(trits.shape)
        weights[name] = (trits * grid[row // group_rows, column // group_columns], 0.0)
    for name, tensor in stored.items():
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        weights[name] = (values, TOLERANCE.get(tensor.tensor_type.name, 0.0))
    return weights


def main() -> None:
    found, expected = map(read, sys.argv[1:])
    assert found.keys() == expected.keys()
    for name, (values, tolerance) in found.items():
        truth = expected[name][0].ravel()
        assert np.linalg.norm(values.ravel() - truth) <= tolerance * np.linalg.norm(truth), name
    print(f"{len(found)} tensors agree")


if __name__ == "__main__":
    main()
