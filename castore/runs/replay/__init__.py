"""Inside one attempt: steps, gates and maps, recorded or replayed."""
