"""Lists the keys of config.json that the installed transformers and mlx-lm read for each model.

python testdata/upstream/loader_keys.py > testdata/expected/loader-keys.json
"""

import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import re
from typing import Any

IN_TRANSFORMERS = ["llama", "mistral", "granite", "qwen2", "qwen3", "qwen3_moe", "bitnet"]
IN_MLX = [*IN_TRANSFORMERS, "minicpm", "qwen3_5", "prism_hadamard_qwen35"]
# What transformers runs for every decoder, beside the decoder's own file.
SHARED = ["cache_utils", "masking_utils", "modeling_rope_utils"]
# An attribute of a config, but not a method of it.
ATTRIBUTE = r'config\.(?!json)([a-z_0-9]+)\b(?!\()|(?:get|has)attr\([\w.]*config, "([a-z_0-9]+)"'
MEMBER = r'\bconfig(?:\.get\(|\[)"([a-z_0-9]+)"'


def found(pattern: str, source: Any) -> set[str]:
    return {"".join(groups) for groups in re.findall(pattern, inspect.getsource(source))}


def fields(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def of_transformers(model_type: str) -> set[str]:
    transformers = importlib.import_module("transformers")
    config = transformers.CONFIG_MAPPING[model_type]
    modeling = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    classes = inspect.getmembers(modeling, inspect.isclass)
    own = [c for name, c in classes if c.__module__ == modeling.__name__ and "Vision" not in name]
    shared = [importlib.import_module(f"transformers.{name}") for name in SHARED]
    read = set().union(*(found(ATTRIBUTE, source) for source in own + shared))
    return (
        fields(config) | read | set(re.findall(r'kwargs\.\w+\("(\w+)"', inspect.getsource(config)))
    )


def of_mlx(model_type: str) -> set[str]:
    utils = importlib.import_module("mlx_lm.utils")
    _, arguments = utils._get_classes({"model_type": model_type})
    keys = fields(arguments) | found(MEMBER, utils.load_model)
    if "text_config" in fields(arguments):
        keys |= fields(importlib.import_module("mlx_lm.models.qwen3_5").TextModelArgs)
    else:
        keys.discard("text_config")
    return keys


def main() -> None:
    in_transformers = [*IN_TRANSFORMERS, "qwen3_5", "qwen3_5_text"]
    keys = {
        "versions": {name: importlib.metadata.version(name) for name in ["transformers", "mlx-lm"]},
        "transformers": {name: sorted(of_transformers(name)) for name in in_transformers},
        "mlx-lm": {name: sorted(of_mlx(name)) for name in IN_MLX},
    }
    print(json.dumps(keys))


if __name__ == "__main__":
    main()
