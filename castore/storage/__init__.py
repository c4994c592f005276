"""Bytes on disk: layout, names, manifests, blobs, recipes and locks."""
