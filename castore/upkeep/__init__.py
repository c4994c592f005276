"""Work on a whole store: verify, repair, prune and backup."""
