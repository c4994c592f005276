"""A run from its staging to its end: attempts, outcomes and overrides."""
