"""vLLM behind the engine interface."""
