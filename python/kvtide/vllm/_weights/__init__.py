"""Keeps requests from hitting blocks that other weights computed.

`calls` follows the calls by which an engine's weights change, and `loads` the adapters that its
workers load. `changes` then tells the core, and all else that has something of the old weights.
"""
