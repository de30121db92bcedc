"""onert, the runtime of Samsung's ONE."""

from collections.abc import Iterator

from encircle.ir.dtypes import Array
from encircle.runtimes.runner import Runner, Runs


class Onert(Runner):
    title = "onert"
    package = "--pre onert"
    cause_lines = 2
    reads_circle = True
    reuses_outputs = True

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        import onert

        session = onert.infer.session(model)
        for inputs in runs:
            yield from session.infer(inputs)
