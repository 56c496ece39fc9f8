"""The disk tier under vLLM. The core decides what to read and write, and a `DiskStore` does it.

The disk lies behind the host tier, and its jobs travel with that tier's messages. `tier` is the
scheduler's side, and `worker` the workers', each of which has its own part of every block. Only the
question of what the disk has for a waiting request is asked in the scheduler's process, since an
answer from the workers would take a step.
"""
