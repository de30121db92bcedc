"""Small files that ask for terabytes or for hours."""

import itertools

import numpy as np
from onnx import TensorProto, helper

from helpers.checks import floats, parse

HUGE = 2**31 - 1
SIDE = 2000  # a square of floats is just under the limit for one constant


def chain(start, step, count, signature="(float[1] x) => (float y)", opset=21, **constants):
    """`start` makes t0, and `step` makes {new} from {old}."""
    steps = (step.format(old=f"t{at}", new=f"t{at + 1}", at=at) for at in range(count))
    return parse(f"{signature} {{ {start} {' '.join(steps)} y = Identity(t{count}) }}", opset, **constants)


def many(step, count=2000, **constants):
    """`step` makes a large constant {new}c from the number {new}k, and each is used."""
    text = "{new}k = Constant<value_float={at}.5>() " + step + " {new} = Add({old}, {new}c)"
    return chain("t0 = Identity(x)", text, count, square=[SIDE, SIDE], **constants)


def one(node, shape, opset=21, /, **constants):
    return parse(f"(float{shape} x) => (float y) {{ {node} }}", opset, **constants)


def nested_functions(depth, leaf="b = Neg(a)"):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    calls = (f"{header} F{at + 1} (a) => (b) {{ t = local.F{at}(a) b = local.F{at}(t) }}" for at in range(depth))
    main = f"(float[1] x) => (float y) {{ y = local.F{depth}(x) }}"
    model = parse(f"{main} {header} F0 (a) => (b) {{ {leaf} }} {' '.join(calls)}")
    model.opset_import.add(domain="local", version=1)
    return model


def nested_graphs(depth, node):
    """`node` makes {y} and has the graph of the next level as its {body}, which ends in {z}."""
    text = "v0 = Neg(x)"
    for at in range(depth):
        text = node.format(y=f"v{at + 1}", body=text, z=f"v{at}", at=at)
    return parse(f"(float[1] x, bool c) => (float y) {{ {text} y = Identity(v{depth}) }}", n=100)


def sparse(count, *shape):
    model = chain("t0 = Identity(x)", "{new} = Add({old}, s{at})", count)
    for at in range(count):
        values = helper.make_tensor(f"s{at}", TensorProto.FLOAT, [1], [at + 1])
        places = helper.make_tensor("", TensorProto.INT64, [1], [at])
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, shape))
    return model


def layers(count, steps):
    step = "{new}y = LSTM<hidden_size=1>({old}, w, w) {new} = Squeeze({new}y, axes)"
    signature = f"(float[{steps},1,1] x) => (float y)"
    return chain("t0 = Identity(x)", step, count, signature, w=floats(1, 4, 1), axes=[1])


def transposes():
    perms = itertools.islice(itertools.permutations(range(7)), 2000)
    nodes = (f"p{at} = Transpose<perm={list(perm)}>(c) t{at + 1} = Add(t{at}, p{at})" for at, perm in enumerate(perms))
    start = "r = Range(zero, n, one) c = Reshape(r, shape) t0 = Identity(x)"
    numbers = {"zero": np.float32(0), "n": np.float32(8**7), "one": np.float32(1), "shape": [8] * 7}
    return one(f"{start} {' '.join(nodes)} y = Identity(t2000)", [1], **numbers)


def heavy_function():
    numbers = ",".join(["1.0"] * 20_000)
    return nested_functions(17, f"c = Constant<value_floats=[{numbers}]>() b = Add(a, c)")


ONE = np.float32(1)
SQUARE = "c = Expand(one, square) t0 = Identity(c)"
IF = (
    "{y} = If<then_branch = a () => (float {z}) {{ {body} }}, "
    "else_branch = b () => (float e{at}) {{ e{at} = Abs(x) }}>(c)"
)
LOOP = (
    "{y} = Loop<body = a (int64 i{at}, bool c{at}, float s{at}) => (bool d{at}, float {z}) "
    '{{ d{at} = Identity(c{at}) {body} }}>(n, "", x)'
)
IMAGE = [1, 1, HUGE, HUGE]
LINE = [1, 1, 10**9]

BOMBS = {
    "fill": lambda: one("y = ConstantOfShape(s)", [1], s=[10**6, 10**6]),
    "fills": lambda: many("{new}c = ConstantOfShape<value=float[1] {{{at}}}>(square)"),
    "expands": lambda: many("{new}c = Expand({new}k, square)"),
    "tiles": lambda: many("{new}r = Reshape({new}k, ones) {new}c = Tile({new}r, square)", ones=[1, 1]),
    "ranges": lambda: many("{new}e = Add({new}k, n) {new}c = Range({new}k, {new}e, one)", n=ONE * SIDE**2, one=ONE),
    "sums of a large constant": lambda: many("{new}e = Expand({new}k, square) {new}c = ReduceSum({new}e)"),
    "slow rule": lambda: many("{new}e = Expand({new}k, square) {new}c = Erf({new}e)", 200),
    "transposes": transposes,
    "doubling": lambda: chain("t0 = Identity(w)", "{new} = Concat<axis=0>({old}, {old})", 28, w=floats(4)),
    "long recipe": lambda: chain(SQUARE, "{new} = Sin({old})", 2000, one=ONE, square=[SIDE, SIDE]),
    "float products": lambda: chain(SQUARE, "{new} = MatMul({old}, c)", 2000, one=ONE, square=[SIDE, SIDE]),
    "integer product": lambda: one(
        "c = Expand(one, s) m = MatMul(c, c) y = Cast<to=1>(m)", [1], one=np.int32(1), s=[SIDE, SIDE]
    ),
    "squared sizes": lambda: chain(
        "s = Shape(x) t0 = Add(s, one)", "{new}m = Mul({old}, {old}) {new} = Add({new}m, s)", 60,
        "(float[N] x) => (int64 y)", one=1
    ),
    "halved sizes": lambda: chain(
        "s = Shape(x) t0 = Cast<to=6>(s)", "{new}m = Div({old}, k) {new} = Add({new}m, {old})", 1000,
        "(float[N] x) => (int32 y)", k=np.int32(3)
    ),
    "sparse": lambda: sparse(1, 10**6, 10**6),
    "many sparse": lambda: sparse(2000, SIDE, SIDE),
    "functions": lambda: nested_functions(60),
    "heavy function": heavy_function,
    "ifs": lambda: nested_graphs(30, IF),
    "loops": lambda: nested_graphs(25, LOOP),
    "long layer": lambda: layers(1, 10**9),
    "many layers": lambda: layers(500, 10_000),
    "resize": lambda: one('y = Resize(x, "", "", s)', [1, 1, 3, 3], s=IMAGE),
    "resize linear": lambda: one('y = Resize<mode="linear", antialias=1>(x, "", "", s)', IMAGE, s=[1, 1, 3, 3]),
    "resize cubic": lambda: one('y = Resize<mode="cubic">(x, "", "", s)', [1, 1, 3], s=LINE),
    "max pool": lambda: one("y = MaxPool<kernel_shape=[100000000], dilations=[2]>(x)", LINE),
    "max pool indices": lambda: one("y, i = MaxPool<kernel_shape=[100000000]>(x)", LINE),
    "average pool": lambda: one("y = AveragePool<kernel_shape=[100000000], pads=[5,7], dilations=[2]>(x)", LINE),
    "padded pool": lambda: one("y = AveragePool<kernel_shape=[3], pads=[2,1], ceil_mode=1, strides=[2]>(x)", LINE),
    "pool of many axes": lambda: one("y = LpPool<kernel_shape=[900,900,900,900]>(x)", [1, 1, *[1000] * 4]),
    "lrn": lambda: one("y = LRN<size=100000000>(x)", [1, 10**9, 1, 1]),
    "split": lambda: one("y, z = Split<num_outputs=1000000000, axis=2>(x)", LINE),
    "sequence": lambda: one("s = SplitToSequence<axis=2>(x) y = ConcatFromSequence<axis=0>(s)", LINE),
    "doubled sequence": lambda: chain(
        "t0 = Identity(x)", "{new}s = SplitToSequence({old}) {new}c = ConcatFromSequence<axis=0>({new}s) "
        "{new} = Concat<axis=0>({new}c, {old})", 30
    ),
    "einsum": lambda: one('y = Einsum<equation="ii->i">(x)', [10**9, 10**9]),
    "pad": lambda: one('y = Pad<mode="wrap">(x, p)', [3], p=[10**9, 10**9]),
    "pad reflect": lambda: one('y = Pad<mode="reflect">(x, p)', [3], p=[10**9, 10**9]),
    "pad edge": lambda: one('y = Pad<mode="edge">(x, p)', [3], p=[10**9, 10**9]),
    "dft": lambda: one("y = DFT(x)", [1, 3**19, 1]),
    "stft": lambda: one('y = STFT(x, k, "", n)', [1, 10**9, 1], k=1, n=10**8),
    "mel": lambda: one("y = MelWeightMatrix(n, n, n, low, high)", [1], n=10**9, low=ONE, high=ONE * 9),
    "determinant": lambda: one("y = Det(x)", [10**6, 10**6]),
    "col2im": lambda: one("y = Col2Im(x, s, s)", [1, 10**8, 1], s=[10**4, 10**4]),
    "scatter": lambda: one("y = ScatterND(x, i, u)", [10**9], i=[[5]], u=floats(1)),
    "shape from data": lambda: one("s = Cast<to=7>(x) y = ConstantOfShape(s)", [10**9]),
    "rank": lambda: one("s = Expand(k, n) y = Reshape(x, s)", [1], k=1, n=[10**6]),
    "one hot": lambda: one("y = OneHot(x, n, v)", [5], n=10**9, v=floats(2)),
    "triangle": lambda: one("y = Trilu(x)", [10**6, 10**6]),
    "running product": lambda: one("y = CumProd(x, k)", LINE, 26, k=2),
    "conv": lambda: one("w = ConstantOfShape(s) y = Conv(x, w)", [1, 1, *[1000] * 4], s=[1, 1, *[900] * 4]),
    "grouped conv": lambda: one(
        "w = ConstantOfShape(s) y = ConvTranspose<group=10000000>(x, w)", [1, 2 * 10**7, 2, 2], s=[2 * 10**7, 2, 2, 2]
    ),
    "dilated conv": lambda: one("y = ConvTranspose<dilations=[500000000]>(x, w)", [1, 1, 2], w=floats(1, 1, 3)),
    "regions": lambda: one(
        "y = RoiAlign<output_height=1000000, sampling_ratio=1000000>(x, r, i)", [1, 1, 4, 4], r=floats(1, 4), i=[0]
    ),
    "suppression": lambda: one(
        "s = ConstantOfShape(n) i = NonMaxSuppression(x, s, k) y = Cast<to=1>(i)", [10**4, 2, 4],
        n=[10**4, 10**4, 2], k=[1]
    ),
    "ngrams": lambda: one(
        'i = Cast<to=7>(x) y = TfIdfVectorizer<mode="TF", min_gram_length=2, max_gram_length=2, ngram_counts=[0,0], '
        "max_skip_count=1000000000, ngram_indexes=[1000000000], pool_int64s=[1,2]>(i)", [10**9]
    ),
}  # fmt: skip
