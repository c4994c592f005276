"""The loop that retries, stalls and tidies, and the daemon that turns it."""
