"""Threads as folders: their names, moves and removal, and the counter."""
