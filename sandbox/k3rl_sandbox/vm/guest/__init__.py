"""What runs inside a microVM. It may use only the standard library."""
