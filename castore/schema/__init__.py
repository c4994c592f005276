"""What a manifest may say: each kind of thread's records, its state and its fold."""
