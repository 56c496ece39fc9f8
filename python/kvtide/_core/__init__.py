"""The types in which Python talks to the Rust core, `kvtide._native.Manager`."""
