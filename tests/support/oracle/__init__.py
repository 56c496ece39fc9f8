"""vLLM's real scheduler over a stand-in for the GPU, which checks all that a step reads.

Each slot and each recurrent state holds a fingerprint of the prefix that it stands for. The worker
knows only what the scheduler's outputs tell it, as a real one does.
"""
