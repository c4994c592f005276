"""The console: live pages over a store, for whoever is on call. It needs the `ui` extra."""
