"""The identity of an engine's computation, which decides whose blocks on disk it may hit.

A block's hash names its tokens. The identity names all else that its bytes depend on, by content:
the `settings`, the `weights` with a `checksum` of each, and the adapter's files. `computation` puts
those together, and keeps the result up to date.

A needless miss is cheap and a wrong hit is not. So the lists here mostly say what is left out, and
a field that a later vLLM adds to a model's, a cache's or a kernel's config is part of the identity.
"""
