"""Avoids a race between two threads of LiteRT-LM's GPU backend."""

import re

from encircle.ir import Graph
from encircle.targets.spec.target import Target


def gpu_cache_names(graph: Graph, target: Target) -> None:
    """Give a decoder's caches their other name that LiteRT-LM knows, `k_cache_0` for `kv_cache_k_0`.

    It binds a tensor whose name starts with "kv" straight to the shaders, and swaps each cache's two buffers after a
    step. Meanwhile another thread records a later step, and on a busy machine that one then reads the stale buffer.
    A tensor of another name is copied in and out.
    """

    def renamed(name: str) -> str:
        return re.sub(r"^kv_cache_([kv])_", r"\1_cache_", name)

    for value in graph.inputs:
        value.name = value.name and renamed(value.name)
    graph.output_names = list(map(renamed, graph.output_names))
