"""Graph threads, and importing them. Nothing here imports LangGraph."""
