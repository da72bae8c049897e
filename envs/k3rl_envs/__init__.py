"""Built-in environments and verifiers."""
