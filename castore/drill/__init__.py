"""The resume drill: kill the work at each boundary, resume it, and compare."""
