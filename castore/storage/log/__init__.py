"""Manifests: their lines, their generations, and the one commit."""
