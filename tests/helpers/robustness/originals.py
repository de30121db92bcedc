"""Small valid models that between them use most kinds of operator, for mutations to start from."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from helpers.checks import parse

# A tensor that is declared between < and > without values gets seeded ones.
TEXTS = {
    "convolution": (13, """(float[1,4,8,8] x) => (y) <float[6,2,3,3] w, float[6] b, float[5,6] v, float[5] c> {
        t = Conv<group=2, pads=[1,1,1,1], strides=[1,1], dilations=[1,1], kernel_shape=[3,3]>(x, w, b)
        n = BatchNormalization<epsilon=0.001>(t, b, b, b, b)  r = Relu(n)  g = GlobalAveragePool(r)
        f = Flatten<axis=1>(g)  m = Gemm<transB=1, alpha=0.5, beta=2.0>(f, v, c)  y = Softmax<axis=-1>(m) }"""),
    "other convolutions": (17, """(float[1,2,6] x, float[1,2,4,4] p, float[1,2,3,4,4] q) => (a, b, c)
        <float[3,2,3] u, float[2,3,3,3] v, float[3] bias, float[2,2,2,2,2] w> {
        a = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, u, bias)  c = Conv<pads=[0,1,0,1,0,1]>(q, w)
        b = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1], group=1>(p, v, bias) }"""),
    "pools": (19, """(float[1,2,7,7] x) => (a, i, b, c, d) {
        a, i = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, dilations=[1,1], storage_order=0>(x)
        b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1, strides=[2,1]>(x)
        c = LpPool<kernel_shape=[2,3], p=2>(x)  d = LRN<size=3, alpha=0.1>(x) }"""),
    "resize": (19, """(float[1,2,4,4] x) => (a, b, c) <float[4] s = {1,1,2,1.5}, int64[2] n = {3,7}> {
        a = Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, "", s)
        b = Resize<mode="linear", axes=[2,3], antialias=0>(x, "", "", n)
        c = Resize<mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1>(x, "", s) }"""),
    "blocks": (18, """(float[1,4,4,4] x) => (a, b, c, d, e) <int64[8] p = {0,0,1,2,0,0,2,1}, float k = {0.5},
        int64[4] r = {1,2,1,2}> {
        a = DepthToSpace<blocksize=2, mode="CRD">(x)  b = SpaceToDepth<blocksize=2>(x)
        c = Pad<mode="reflect">(x, p)  d = Pad(x, p, k)  e = Tile(x, r) }"""),
    "shapes": (15, """(float[N,4,6] x) => (y, z) <int64[1] zero = {0}, int64[2] rest = {-1,3}, int64[3] e = {1,1,1}> {
        s = Shape<start=0>(x)  n = Gather<axis=0>(s, zero)  t = Concat<axis=0>(n, rest)  r = Reshape(x, t)
        p = Transpose<perm=[0,2,1]>(r)  u = Unsqueeze(p, zero)  q = Squeeze(u, zero)  y = Expand(q, e)
        z = ConstantOfShape<value=float[1] {2}>(s) }"""),
    "slices": (18, """(float[4,6] x) => (a, b, c, d, e, f) <int64[2] from = {0,5}, int64[2] to = {3,0},
        int64[2] axes = {0,1}, int64[2] by = {2,-2}, int64[2] parts = {1,3}, int64 k = {1}> {
        a = Slice(x, from, to, axes, by)  b, c = Split<axis=0>(x, parts)  d, e = Split<axis=1, num_outputs=2>(x)
        f = Trilu<upper=0>(x, k) }"""),
    "indexing": (18, """(float[3,4] x, int64[2,2] i) => (a, b, c, d, e, f) <int64[2,1] j = {2,0}, float[2,4] u,
        int64[1,2] k = {1,-1}, float[1,2] v, int64 depth = {4}, float[2] values = {0,3}> {
        a = Gather<axis=1>(x, i)  b = GatherElements<axis=0>(x, i)  c = GatherND<batch_dims=0>(x, j)
        d = ScatterND<reduction="add">(x, j, u)  e = ScatterElements<axis=1>(x, k, v)
        f = OneHot<axis=-1>(i, depth, values) }"""),
    "searching": (17, """(float[3,5] x, int64[6] i) => (a, b, c, d, e, f, g) <int64[1] k = {2}, bool[3] m = {1,0,1}> {
        a, b = TopK<axis=1, largest=1, sorted=1>(x, k)  c = ArgMax<axis=0, keepdims=0, select_last_index=1>(x)
        d = NonZero(i)  e = Unique<sorted=1>(i)  f = Compress<axis=0>(x, m)  g = Hardmax<axis=0>(x) }"""),
    "reductions": (18, """(float[2,3,4] x) => (a, b, c, d, e) <int64[2] axes = {0,-1}, int64 axis = {1}> {
        a = ReduceMean<keepdims=0>(x, axes)  b = ReduceLogSumExp<noop_with_empty_axes=0>(x, axes)  c = ReduceMax(x)
        d = CumSum<exclusive=1, reverse=1>(x, axis)  e = ReduceL2<keepdims=1>(x, axes) }"""),
    "elementwise": (20, """(float[2,3] x) => (a, b, c, d) <float[3] w, float low = {-1}, float high = {1}> {
        p = PRelu(x, w)  q = Clip(p, low, high)  r = LeakyRelu<alpha=0.1>(q)  s = Gelu<approximate="tanh">(r)
        a = Pow(w, s)  m = Greater(x, w)  b = Where(m, x, low)  t = HardSigmoid<alpha=0.3, beta=0.4>(x)
        c = Sum(t, w, x)  e = Erf(x)  d = Div(e, w) }"""),
    "integers": (18, """(int32[2,3] i, bool[3] m) => (a, b, c, d) <int32[3] k = {1,2,-3}, uint8[1] by = {2}> {
        a = Mod<fmod=0>(i, k)  u = Cast<to=2>(i)  b = BitShift<direction="LEFT">(u, by)  c = BitwiseAnd(i, k)
        e = Equal(i, k)  n = Not(m)  d = Xor(e, n) }"""),
    "normalization": (21, """(float[2,4,3] x) => (a, b, c, d, e) <float[3] s, float[4] g> {
        a = LayerNormalization<axis=-1, epsilon=0.01>(x, s, s)  b = InstanceNormalization(x, g, g)
        c = GroupNormalization<num_groups=2>(x, g, g)  d = LpNormalization<axis=1, p=1>(x)
        e = MeanVarianceNormalization<axes=[0,2]>(x) }"""),
    "products": (17, """(float[2,3,4] x) => (a, b, c) <float[4,5] w, float[5] bias, float[4] v> {
        m = MatMul(x, w)  a = Add(m, bias)  b = Einsum<equation="bij,bkj->bik">(x, x)  c = MatMul(x, v) }"""),
    "attention": (23, """(float[1,3,8] x) => (a, b, c) <float[3,3] mask, float[8] s, float[1,3,2] angle> {
        a = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1, scale=0.5>(x, x, x, mask)
        b = RMSNormalization<axis=-1>(x, s)  c = RotaryEmbedding<num_heads=2, interleaved=0>(x, angle, angle) }"""),
    "sampling": (20, """(float[1,2,5,5] x, float[1,2,2,2] grid) => (a, b, c) <float[1,4] box = {0,1,3,4},
        int64[1] image = {0}, float[1,3,4] boxes = {0,0,1,1,0,0.1,1,1.1,2,2,3,3}, int64[3] s = {1,1,-1},
        int64[1] most = {2}, float[1] iou = {0.5}, int64[4] from = {0,0,0,0}, int64[4] to = {1,1,1,3}> {
        a = GridSample<mode="linear", padding_mode="border", align_corners=1>(x, grid)
        b = RoiAlign<output_height=2, output_width=2, sampling_ratio=2, spatial_scale=1.0>(x, box, image)
        p = Slice(x, from, to)  scores = Reshape(p, s)  c = NonMaxSuppression(boxes, scores, most, iou) }"""),
    "signals": (17, """(float[1,16,1] x) => (a, b) <int64 n = {8}, int64 step = {4}> {
        a = DFT<axis=1, onesided=1, inverse=0>(x, n)  w = HannWindow<periodic=1>(n)  b = STFT(x, step, w, n) }"""),
    "generators": (17, """(float[3,3] x) => (y, z) <int64 a = {1}, int64 b = {7}, int64 by = {2}> {
        r = Range(a, b, by)  f = Cast<to=1>(r)  e = EyeLike<k=1>(x)  k = Constant<value_floats=[1.0,2.0,3.0]>()
        y = Sum(x, f, e, k)  z = Dropout(x) }"""),
    "lstm": (14, """(float[3,2,2] x) => (y, h, c) <float[2,8,2] w, float[2,8,2] r, float[2,16] b, int32[2] n = {3,2},
        float[2,2,2] s> { y, h, c = LSTM<hidden_size=2, direction="bidirectional", clip=3.0>(x, w, r, b, n, s, s) }"""),
    "gru": (14, """(float[3,1,2] x) => (y, z) <float[1,6,2] w, float[1,6,2] r, float[1,2,2] v> {
        y = GRU<hidden_size=2, linear_before_reset=1, layout=0>(x, w, r)
        z = RNN<hidden_size=2, activations=["Tanh"]>(x, v, v) }"""),
    "if": (17, """(float[2,3] x, bool c) => (float y) <float[3] w> {
        y = If<then_branch = a () => (float[2,3] p) { p = Mul(x, w) },
               else_branch = b () => (float[2,3] q) { q = Neg(x) }>(c) }"""),
    "loop": (17, """(float[3] x) => (float y, float z) <int64 n = {3}, bool go = {1}, float[3] w> {
        y, z = Loop<body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[3] u) {
            d = Identity(c)  t = Add(s, w)  u = Tanh(t) }>(n, go, x) }"""),
    "scan": (17, """(float[4,3] x) => (float y, float z) <float[3] w> {
        y, z = Scan<num_scan_inputs=1, scan_input_axes=[0], scan_output_directions=[1],
            body = b (float[3] s, float[3] e) => (float[3] t, float[3] u) { t = Add(s, e)  u = Neg(t) }>(w, x) }"""),
    "sequences": (17, """(float[4,3] x) => (y, z) <int64 i = {1}, int64 part = {2}> {
        s = SplitToSequence<axis=0>(x, part)  y = SequenceAt(s, i)  t = SequenceInsert(s, y)
        z = ConcatFromSequence<axis=1, new_axis=1>(t) }"""),
    "functions": (17, """(float[2,3] x) => (float y) { t = local.Step<slope=0.2>(x)  y = local.Step(t) }
        <domain: "local", opset_import: ["": 17]> Step <slope: float = 0.1> (a) => (b) {
            n = Neg(a)  b = LeakyRelu<alpha: float = @slope>(n) }"""),
    "qdq": (19, """(float[1,2,4,4] x) => (y) <float s = {0.05}, int8 z = {1}, int8[3,2,3,3] w, float[3] t,
        int8[3] o = {0,0,0}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear<axis=0>(w, t, o)
        c = Conv<pads=[1,1,1,1]>(d, v)  r = QuantizeLinear(c, s, z)  y = DequantizeLinear(r, s, z) }"""),
    "qlinear": (13, """(float[1,2,3,3] x) => (a, b, c) <float s = {0.0473}, uint8 z = {9}, uint8[2,2,2,2] w,
        uint8[3,2] v, int32[2] bias = {5,-7}> {
        q, t, o = DynamicQuantizeLinear(x)  a = MatMulInteger(q, v, o, z)  u = QuantizeLinear(x, s, z)
        p = QLinearConv(u, s, z, w, s, z, s, z, bias)  b = DequantizeLinear(p, s, z)
        m = QLinearMatMul(u, s, z, v, s, z, s, z)  c = DequantizeLinear(m, s, z) }"""),
    "old attributes": (9, """(float[1,2,4,4] x) => (a, b, c, d, e) <float[4] s = {1,1,2,2}> {
        a = Upsample<mode="linear">(x, s)  p = Pad<pads=[0,0,1,1,0,0,1,1], value=1.0>(x)  b = Clip<min=0.0, max=6.0>(p)
        t = Slice<starts=[1], ends=[2], axes=[1]>(x)  c = Squeeze<axes=[0,1]>(t)  d = LogSoftmax<axis=2>(x)
        e = ReduceSum<axes=[1]>(x) }"""),
    "large weight": (17, """(float[1,48] x) => (y) <float[48,48] w> { m = MatMul(x, w)  y = Sigmoid(m) }"""),
    "sparse": (17, """(float[2,3] x) => (float y) { y = Add(x, sparse) }"""),
}  # fmt: skip


def original(name):
    opset, text = TEXTS[name]
    model = parse(text, opset)
    graph, rng = model.graph, np.random.default_rng(0)
    model.opset_import.extend(helper.make_opsetid(function.domain, 1) for function in model.functions)
    for value in graph.value_info:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if value.name not in {tensor.name for tensor in graph.initializer}:
            numbers = rng.uniform(0.1, 1, shape) if dtype.kind == "f" else rng.integers(0, 20, shape)
            graph.initializer.append(numpy_helper.from_array(numbers.astype(dtype), value.name))
    graph.ClearField("value_info")
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    if name == "sparse":
        values = helper.make_tensor("sparse", onnx.TensorProto.FLOAT, [2], [1, 2])
        places = helper.make_tensor("places", onnx.TensorProto.INT64, [2], [1, 4])
        graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    return model
