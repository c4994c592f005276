"""The seam: the only code that touches a store's files or reads the clock."""
