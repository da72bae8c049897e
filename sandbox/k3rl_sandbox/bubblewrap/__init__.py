"""The bubblewrap back end: new namespaces for each command, over a private folder that lasts between them."""

from k3rl_sandbox.bubblewrap.box import restore, start

__all__ = ["restore", "start"]
