"""The host tier under vLLM. The core decides what to copy, and each worker's threads copy it.

`config` turns the option `host` into a KV connector, and `connector` is that connector. `tier` is
its scheduler's side and `worker` its workers'. A load is no part of a request here. The request is
passed over while its blocks come, and then starts on an ordinary hit.
"""
