"""What people are shown, shared by the commands and the report."""
