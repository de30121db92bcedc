"""Defines the graph of TFLite-level operators that lowerings build, passes rewrite and backends write."""
