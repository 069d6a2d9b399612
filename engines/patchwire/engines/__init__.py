"""Adapters that put patchwire's tensors in the form that an engine takes: `vllm`, `sglang`, `transformers` and `torch`.

Each takes a `Client`, or without one does the work in its own process, which needs the [server] extra.
"""
