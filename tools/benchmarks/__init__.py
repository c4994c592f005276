"""Benchmarks: ratios to a peer, taken in one run."""
