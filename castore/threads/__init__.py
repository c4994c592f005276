"""Checkpoints, claims, pins, forks, retention and listing."""
