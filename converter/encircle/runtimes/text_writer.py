"""Lets a decoder write texts on LiteRT, several pieces of a text in each run."""

from collections.abc import Callable, Iterator

import numpy as np

from encircle.runtimes.litert import Observer
from encircle.runtimes.runner import Array, Runs

_Predict = Callable[[Array], Array]


class TextWriter(Observer):
    """A runner that yields `count` seeded texts, or none if the model's one output does not predict the next token.

    It takes the inputs of one run, and replaces the one at the index `tokens`. To write token by token would take a run
    for each. So a text is cut into pieces of `piece_length`, and each run samples the next token of every piece.
    """

    def __init__(self, tokens: int, vocabulary: int, count: int, piece_length: int) -> None:
        super().__init__([], {})
        self.tokens, self.vocabulary = tokens, vocabulary
        self.count, self.piece_length = count, piece_length

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        interpreter, rng = self.load(model), np.random.default_rng(0)
        [inputs] = map(list, runs)
        output = interpreter.get_output_details()[0]["index"]

        def predict(text: Array) -> Array:
            inputs[self.tokens] = text
            self.invoke(interpreter, inputs)
            logits: Array = interpreter.get_tensor(output)
            return logits.reshape(len(text), -1, self.vocabulary)

        text = rng.integers(0, self.vocabulary, inputs[self.tokens].shape).astype(inputs[self.tokens].dtype)
        if not self._is_causal(predict, text):
            return
        for _ in range(self.count):  # Each text overwrites the last, so that no piece follows mere noise.
            text = np.roll(text, 1, 1)
            for offset in range(min(self.piece_length, text.shape[1] - 1)):
                read = np.arange(offset, text.shape[1] - 1, self.piece_length)
                text[:, read + 1] = _sampled(predict(text)[:, read], rng)
            yield text

    def _is_causal(self, predict: _Predict, text: Array) -> bool:
        """Return whether each token has logits, and a change of the middle token reaches no earlier one."""
        middle, changed = text.shape[1] // 2, text.copy()
        changed[:, middle] = (text[:, middle] + self.vocabulary // 2) % self.vocabulary
        before, after = predict(text), predict(changed)
        return before.shape[1] == text.shape[1] and np.array_equal(before[:, :middle], after[:, :middle], True)


def _sampled(logits: Array, rng: np.random.Generator) -> Array:
    """Draw a token from the softmax of each row."""
    totals = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64).cumsum(-1)
    tokens: Array = (totals < rng.random((*logits.shape[:-1], 1)) * totals[..., -1:]).sum(-1)
    return tokens
