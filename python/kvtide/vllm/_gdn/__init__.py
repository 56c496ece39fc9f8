"""`gdn=kvtide`: a Gated DeltaNet model's drafts run through `kvtide.kernels`.

`choice` runs in the engine's process, and the other modules in its workers.
"""
