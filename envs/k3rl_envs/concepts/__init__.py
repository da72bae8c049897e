"""Task synthesis: questions about a user's documents, spread over a graph of their concepts."""
