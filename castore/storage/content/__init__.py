"""Values as bytes: blobs, chunks, deltas and recipes."""
