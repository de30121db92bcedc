"""Nodes that only look like an earlier one must not take its result."""

import numpy as np

from helpers.checks import check, floats, parse


def test_equal_nodes_on_the_shapes_of_different_inputs():
    model = parse("""(float[n,2] a, float[m,2] b) => (float[?] c, float[?] d, float[?] e) {
        first = Constant <value = int64[1] {0}> ()
        again = Constant <value = int64[1] {0}> ()
        second = Constant <value = int64[1] {1}> ()
        sa = Shape(a)
        sb = Shape(b)
        n = Gather(sa, first)
        m = Gather(sb, again)
        two = Gather(sb, second)
        c = ConstantOfShape <value = float[1] {1}> (n)
        d = ConstantOfShape <value = float[1] {1}> (m)
        e = ConstantOfShape <value = float[1] {2}> (two)
    }""")
    check(model, {"a": floats(3, 2), "b": floats(5, 2)}, {"a": floats(4, 2), "b": floats(1, 2)})


def test_attributes_and_the_count_of_outputs_tell_nodes_apart():
    text = """(int64[1] x) => (int64[?,?] a, int64[?,?] b, int64[?,?] c, int64[?,?] d, int64[?,?] e) {
        p, q = Split <axis = 0> (k)
        r, s = Split <axis = 1> (k)
        t, u, v = Split <axis = 0> (k)
        w, z = Split <axis = 0> (k)
        a = Add(x, q)
        b = Add(x, s)
        c = Add(x, u)
        d = Add(x, w)
        e = Add(x, z)
    }"""
    check(parse(text, opset=13, k=np.arange(12).reshape(6, 2)), {"x": np.array([3])})


def test_equal_branches_read_their_own_scope():
    branch = "g () => (int64[1] r) { r = Identity(i) }"
    model = parse(f"""(int64[1] x) => (int64[3,1] y) {{
        ks = Constant <value = int64[3,1] {{1, 2, 3}}> ()
        y = Scan <num_scan_inputs = 1, body = body (int64[1] i) => (int64[1] o) {{
            yes = Constant <value = bool {{1}}> ()
            j = If <then_branch = {branch}, else_branch = {branch}> (yes)
            o = Add(j, x)
        }}> (ks)
    }}""")
    check(model, {"x": np.array([10])}, unroll=True)
