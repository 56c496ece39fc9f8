"""Downloads the weights of the model that the tests and the demo serve.

A server would do so as it starts, but from a list of the revision's files, which not every mirror
of the hub has. It resolves the revision as this does, and so finds the weights in the cache.
"""

from huggingface_hub import HfApi

from support.chat import MODEL

hub = HfApi()
hub.hf_hub_download(MODEL, "model.safetensors", revision=hub.resolve_revision(MODEL))
