"""What records mean: values, checkpoints, status, claims, forks and retention."""
