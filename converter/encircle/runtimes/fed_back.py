"""Runs a model that reads in each run what it gave in the run before: a state, or a token."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from encircle.errors import StageError
from encircle.runtimes.process import Ending
from encircle.runtimes.runner import Array, RunError, Runner, Runs, Signature, States


class _Wrapper(Runner):
    """A runner that changes the inputs of another one, and that loads and fails as that one does."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.title = runner, runner.title
        self.reads_circle, self.reuses_outputs = runner.reads_circle, runner.reuses_outputs

    def failure(self, ending: Ending) -> RunError | StageError:
        return self.runner.failure(ending)


class FedBack(_Wrapper):
    """A runner that carries `states` from run to run.

    It yields the other outputs of each run, and after the last run the states. The inputs in `given`, by their index,
    take the place of those of every run, so that large ones are sent to the child process only once.
    """

    def __init__(self, runner: Runner, states: States, given: Mapping[int, Array] | None = None) -> None:
        super().__init__(runner)
        self.states = states
        self.given = {index: np.ascontiguousarray(array) for index, array in (given or {}).items()}

    def at(self, signature: Signature) -> Runner | None:
        runner = self.runner.at(signature)
        return runner and FedBack(runner, self.states, self.given)

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        states, position = self.states, 0

        def with_states() -> Runs:
            nonlocal position
            for inputs in runs:
                position = 0
                yield states.fed_into([self.given.get(index, array) for index, array in enumerate(inputs)])

        for result in self.runner.run(model, with_states()):
            if position in states.outputs:
                states.held[position] = result.copy()
            else:
                yield result
            position += 1
        yield from (states.held[position] for position in states.outputs)


class TextSampler(_Wrapper):
    """A runner that lets a decoder continue the first run's token, by sampling from its logits.

    `runner` yields the logits of one token for each run. This yields the token that was read, and then those logits.
    """

    def __init__(self, runner: Runner, tokens_input: int, run_count: int) -> None:
        super().__init__(runner)
        self.tokens_input, self.run_count = tokens_input, run_count

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        rng, text = np.random.default_rng(0), list[int]()

        def with_last_token(given: Sequence[Array]) -> list[Array]:
            inputs = list(given)
            if not text:
                text.append(inputs[self.tokens_input].item())
            inputs[self.tokens_input] = np.full_like(inputs[self.tokens_input], text[-1])
            return inputs

        results = self.runner.run(model, map(with_last_token, runs))
        for _, logits in zip(range(self.run_count), results, strict=False):
            yield from (np.array(text[-1]), logits)
            text.append(int(np.argmax(logits.ravel() + rng.gumbel(size=logits.size))))  # This samples the softmax.
