"""The host tier under vLLM. The core decides what to copy, and vLLM's own worker copies it.

`config` turns the option `host` into a KV connector, `connector` is that connector, and `tier` is
its scheduler's side. A load is no part of a request here. The request is passed over while its
blocks come, and is then admitted on an ordinary hit.
"""
