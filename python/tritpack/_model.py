"""A model's weights as NumPy arrays, and a model that decodes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tritpack import _native
from tritpack._arguments import Keys, Rule, Source, count, integers, read_as, refuse


@dataclass(frozen=True, eq=False)
class Tensor:
    """A ternary tensor.

    Attributes:
        trits: Each -1, 0 or 1, in the tensor's shape.
        scales: A matrix with one for each group. The rows of all experts count in order.
        group: The rows and the columns that share a scale.
    """

    trits: NDArray[np.int8]
    scales: NDArray[np.float32]
    group: tuple[int, int]

    def values(self) -> NDArray[np.float32]:
        """The weights: each trit times its scale."""
        trits = self.trits.reshape(-1, self.trits.shape[-1])
        rows, columns = (np.arange(n) // g for n, g in zip(trits.shape, self.group, strict=True))
        values: NDArray[np.float32] = trits * self.scales[np.ix_(rows, columns)]
        return values.reshape(self.trits.shape)


@dataclass(frozen=True, eq=False)
class Generation:
    """A prompt's continuation.

    Attributes:
        text: The new text.
        tokens: The new tokens, with the stop token if one ended them.
        logprobs: The log-probability of each of them before any sampling, if those were asked for.
    """

    text: str
    tokens: list[int]
    logprobs: NDArray[np.float32] | None


class Weights:
    """The ternary tensors of any source, read on demand. The architecture need not be known.

    Where it is, names and the order of rows are those of a GGUF.
    """

    def __init__(
        self,
        source: Source,
        *,
        absmean: Rule = None,
        absmax: Rule = None,
        ignore_setting: Keys = (),
        tokenizer: Source | None = None,
    ) -> None:
        self._weights = _native.Weights(read_as(source, absmean, absmax, ignore_setting, tokenizer))

    def tensor_names(self) -> list[str]:
        """The names of the ternary tensors."""
        return self._weights.names()

    def tensor(self, name: str) -> Tensor:
        """Reads a tensor's trits, and its scales on the coarsest grid that holds them."""
        trits, scales, shape, group = self._weights.trits(name)
        return Tensor(trits.reshape(shape), scales.reshape(-1, -(-shape[-1] // group[1])), group)


class Model(Weights):
    """A model that is loaded to decode. Threads may share it, and then take turns.

    Args:
        source: A checkpoint or a GGUF file.
        absmean, absmax, ignore_setting, tokenizer: How to read it, as in `convert`.
        device: ``cpu``, ``cuda`` or ``wgpu``.
        layout: How ternary weights are kept: ``auto``, ``two-bit`` or ``bitcos``.
        kernel: One of the CPU kernels in `kernels.available`. The default is the fastest.
        activations: What shares an int8 scale, ``token`` or 128. The default is as trained.
        threads: The default is one for each core.

    Attributes:
        warnings: What opening the model turned up, as in a report.
    """

    def __init__(
        self,
        source: Source,
        *,
        absmean: Rule = None,
        absmax: Rule = None,
        ignore_setting: Keys = (),
        tokenizer: Source | None = None,
        device: str = "cpu",
        layout: str = "auto",
        kernel: str | None = None,
        activations: str | int | None = None,
        threads: int | None = None,
    ) -> None:
        rounding = None if activations is None else str(activations)
        flags = {"device": device, "layout": layout, "kernel": kernel, "activations": rounding}
        threads = count("threads", threads, least=1)
        reading = read_as(source, absmean, absmax, ignore_setting, tokenizer)
        self._decoder = _native.Decoder(reading, flags, threads)
        self.warnings: list[dict[str, str]] = json.loads(self._decoder.warnings())
        self._weights = _native.Weights(reading)

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """The tokens of `text` or, with `chat`, of a request to answer it."""
        return self._decoder.encode(text, chat)

    def decode(self, tokens: ArrayLike) -> str:
        """The text of `tokens`, without control tokens."""
        return self._decoder.decode(_ids(tokens))

    def logits(self, prompt: str | ArrayLike) -> NDArray[np.float32]:
        """The logits after each token of a text or of token ids, as ``[tokens, vocabulary]``."""
        tokens = self._tokens(prompt, chat=False)
        return self._decoder.logits(tokens).reshape(len(tokens), -1)

    def logprobs(self, prompt: str | ArrayLike) -> NDArray[np.float32]:
        """The log-probability of each token after those before it. The first token has none."""
        return self.logprobs_many([prompt])[0]

    def logprobs_many(self, prompts: Iterable[str | ArrayLike]) -> list[NDArray[np.float32]]:
        """`logprobs` for each prompt. Many endings to one context cost that context about once."""
        rows = self._decoder.logprobs(self._tokens_of_each(prompts, chat=False))
        return [np.array(row, np.float32) for row in rows]

    def generate(
        self,
        prompt: str | ArrayLike,
        max_tokens: int = 128,
        *,
        chat: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        top_k: int = 0,
        min_p: float = 0.0,
    ) -> str:
        """The text that follows a text or token ids.

        Args:
            prompt: What to continue.
            max_tokens: The most to add, if no stop token or the end of the context comes first.
            chat: Answers the text through the model's chat template.
            temperature: Zero is greedy.
            top_p: Samples only from the likeliest tokens that add up to this probability.
            seed: Makes sampling repeatable.
            top_k: Samples only from this many of the likeliest tokens. Zero means all.
            min_p: Samples only from tokens with this share of the likeliest one's probability.
        """
        [generation] = self.generate_many(
            [prompt],
            max_tokens,
            chat=chat,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            top_k=top_k,
            min_p=min_p,
        )
        return generation.text

    def generate_many(
        self,
        prompts: Iterable[str | ArrayLike],
        max_tokens: int = 128,
        *,
        chat: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        top_k: int = 0,
        min_p: float = 0.0,
        logprobs: bool = False,
    ) -> list[Generation]:
        """Continues each prompt as `generate` would, several in each pass over the weights."""
        choosing = {
            "max_tokens": count("max_tokens", max_tokens),
            "temperature": temperature,
            "top_k": count("top_k", top_k),
            "top_p": top_p,
            "min_p": min_p,
            "seed": count("seed", seed),
            "logprobs": logprobs,
        }
        results = self._decoder.generate(self._tokens_of_each(prompts, chat), choosing)
        return [
            Generation(text, tokens, np.array(scores, np.float32) if logprobs else None)
            for text, tokens, scores in results
        ]

    def sequence(self, capacity: int) -> _native.Sequence:
        """Makes room for a text of up to `capacity` tokens, to be fed with `advance`."""
        return self._decoder.sequence(count("capacity", capacity, least=1))

    def advance(self, steps: Mapping[_native.Sequence, ArrayLike]) -> NDArray[np.float32]:
        """Adds token ids to each of several sequences, in as few passes as hold them.

        Returns:
            The logits after each one's last token, as ``[sequences, vocabulary]``.
        """
        if not steps:
            raise refuse("there is no sequence to advance", "pass {sequence: tokens}")
        pairs = [(sequence, _ids(tokens)) for sequence, tokens in steps.items()]
        return self._decoder.advance(pairs).reshape(len(pairs), -1)

    def _tokens_of_each(self, prompts: Iterable[str | ArrayLike], chat: bool) -> list[list[int]]:
        if isinstance(prompts, str):
            raise refuse("`prompts` is one text", "pass a list of prompts")
        return [self._tokens(prompt, chat) for prompt in prompts]

    def _tokens(self, prompt: str | ArrayLike, chat: bool) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt, chat=chat)
        if chat:
            raise refuse("`chat` needs a text, not token ids", "pass the message as a str")
        return _ids(prompt)


def _ids(tokens: ArrayLike) -> list[int]:
    array = integers("tokens", tokens, np.uint32)
    if array.ndim != 1:
        raise refuse(f"the tokens have the shape {array.shape}", "pass one sequence of ids")
    ids: list[int] = array.tolist()
    return ids
