"""Fixtures for the tests. `benches/` and `examples/` each have a link to this folder."""
