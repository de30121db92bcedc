"""Branches and loops."""

import tensorflow as tf

from encircle.backends.tensorflow.exporter import Exporters, Tensor, TracedOperator

EXPORTERS = Exporters()


@EXPORTERS.of("IF")
def branch(operator: TracedOperator, condition: Tensor, *inputs: Tensor) -> Tensor:
    then = operator.subgraph(operator.options.thenSubgraphIndex)
    otherwise = operator.subgraph(operator.options.elseSubgraphIndex)
    return tf.cond(tf.reshape(condition, []), lambda: then.call(inputs), lambda: otherwise.call(inputs))


@EXPORTERS.of("WHILE")
def loop(operator: TracedOperator, *initial: Tensor) -> Tensor:
    condition = operator.subgraph(operator.options.condSubgraphIndex)
    body = operator.subgraph(operator.options.bodySubgraphIndex)
    return tf.while_loop(
        lambda *state: tf.reshape(condition.call(state)[0], []),
        lambda *state: body.call(state),
        list(initial),
        shape_invariants=body.input_shapes,
    )
