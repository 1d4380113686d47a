import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tritpack


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def model(testdata):
    return tritpack.Model(testdata / "bitnet")


@pytest.mark.parametrize("name", ["bitnet", "bonsai", "catq-moe"])
def test_tokens_and_logits_are_transformers(testdata, expected, name):
    model, truth = tritpack.Model(testdata / name), expected(name)
    assert model.encode(truth["prompt"]) == truth["token_ids"]
    assert model.decode(truth["token_ids"]).strip() == truth["prompt"]
    assert model.encode(" Who art thou? ", chat=True) == truth["chat_token_ids"]
    logits = model.logits(truth["prompt"])
    assert np.array_equal(logits, model.logits(np.array(truth["token_ids"])))
    p, q = log_softmax(np.load(testdata / "expected" / f"{name}.npy")), log_softmax(logits)
    assert (np.exp(p) * (p - q)).sum(axis=1).mean() < 0.005


def test_generation_is_the_commands_and_a_seed_repeats(model, testdata, command):
    run = command("tritpack", "run", testdata / "bitnet", "-p", "And the", "-n", "12", "--json")
    assert model.generate("And the", 12) == json.loads(run.stdout)["text"]
    texts = [model.generate("And the", 12, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_layouts_and_threads_give_the_same_logits(model, testdata):
    for layout in ("two-bit", "bitcos"):
        other = tritpack.Model(testdata / "bitnet", layout=layout, threads=1)
        assert np.array_equal(other.logits("And the king"), model.logits("And the king"))


def test_threads_can_share_a_model(model):
    prompts = ["And the king", "In the", "Then they went"] * 4
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: model.generate(prompt, 8), prompts))
    assert texts == [model.generate(prompt, 8) for prompt in prompts]


def test_trits_times_scales_are_the_checkpoints_floats(testdata):
    data = (testdata / "bonsai" / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    stored = json.loads(data[8 : 8 + length])["model.layers.1.mlp.up_proj.weight"]
    start, end = (8 + length + offset for offset in stored["data_offsets"])
    floats = np.frombuffer(data[start:end], np.float16).reshape(stored["shape"])
    tensor = tritpack.Model(testdata / "bonsai").tensor("blk.1.ffn_up.weight")
    assert (tensor.trits.dtype, tensor.group, tensor.scales.shape) == (np.int8, (1, 128), (128, 2))
    assert np.array_equal(tensor.trits, np.sign(floats))
    assert np.array_equal(tensor.values(), floats)


def test_the_trits_of_all_tensors_are_those_that_numpy_counted(testdata, expected):
    weights = tritpack.Weights(testdata / "catq-moe")
    tensors = [weights.tensor(name) for name in weights.tensor_names()]
    assert any(tensor.trits.ndim == 3 for tensor in tensors)
    zeros = sum(np.count_nonzero(tensor.values() == 0) for tensor in tensors)
    assert zeros == expected("catq-moe")["zero_count"]


@pytest.mark.parametrize("tokens", [[], [-1], [10**6], [0.5], [[1, 2]], [1] * 100_000])
def test_wrong_tokens_are_refused(model, tokens):
    with pytest.raises(tritpack.RefusedError):
        model.logits(tokens)


@pytest.mark.parametrize("option", ["device", "layout", "kernel", "activations"])
def test_a_wrong_option_is_refused_by_name(testdata, option):
    with pytest.raises(tritpack.RefusedError, match="nonsense"):
        tritpack.Model(testdata / "bitnet", **{option: "nonsense"})


def interrupt_when(condition):
    """Sends Ctrl-C from a Python thread, which runs only while the call has released the GIL."""
    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def watch():
        while not condition():
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def test_ctrl_c_stops_a_conversion_that_would_wait_for_ever(testdata, tmp_path):
    fcntl = pytest.importorskip("fcntl")
    # Another conversion to the same output holds this lock.
    partial = tmp_path / ".m.gguf.partial"
    partial.mkdir()
    with (partial / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        start = time.monotonic()
        interrupt_when(lambda: time.monotonic() > start + 0.3)
        with pytest.raises(KeyboardInterrupt):
            tritpack.convert(testdata / "bitnet", "m.gguf")
    assert tritpack.convert(testdata / "bitnet", "m.gguf")["outputs"][0]["bytes"] > 0


def test_a_model_still_works_after_ctrl_c(testdata):
    model = tritpack.Model(testdata / "bitnet", kernel="scalar")
    before, start = model.generate("And the", 4), time.monotonic()

    def generate_for_ever():
        while True:
            model.generate("And the", 200)

    interrupt_when(lambda: time.monotonic() > start + 0.1)
    with pytest.raises(KeyboardInterrupt):
        generate_for_ever()
    assert model.generate("And the", 4) == before
