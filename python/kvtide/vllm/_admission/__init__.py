"""Admission under vLLM: the core chooses which waiting request starts next."""
