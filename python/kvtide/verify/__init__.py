"""What is behind `kvtide verify`: real engines on kvtide, compared with stock vLLM."""
