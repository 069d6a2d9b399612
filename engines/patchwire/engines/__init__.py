"""Adapters that put patchwire's tensors in the form that an engine takes: `vllm`, `sglang` and `transformers`.

Each takes a `Client`, or without one does the work in its own process, which needs the [server] extra.
"""
