"""Durable functions: handlers, steps, retry policy, gates and freshness."""
