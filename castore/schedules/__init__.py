"""Schedules: when work is due, the table that holds them, and firing them."""
