"""Engines with weights of their own: a server around each, and a pool that makes them one `Engine`."""
