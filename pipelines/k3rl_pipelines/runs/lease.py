"""One writer at a time for a run at a URL. Object stores have no locks, so the holder keeps rewriting a file."""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from k3rl.errors import InputError

_log = logging.getLogger(__name__)
NAME = ".lease"
_RENEW_SECONDS = 10.0
_RELEASE_SECONDS = 10.0  # how long `release` waits for a renewal, which could write a removed lease again
_EXPIRY = 6  # renewals missed


class Lease:
    """`holder` names a working copy that the caller has locked, so a lease under that name is a dead process's."""

    def __init__(self, fs: Any, root: str, holder: str, shown: str) -> None:
        self._fs, self._path, self._holder = fs, f"{root}/{NAME}", holder
        self._released = threading.Event()
        self.is_lost = False
        rival = self._living_rival(shown)
        if not rival:
            self._write()
            time.sleep(_RENEW_SECONDS / 10)  # of two that wrote at once, the later one stays
            lease = self._read()
            rival = lease if self._is_foreign(lease) else None
        if rival:
            raise InputError(
                f"Another k3rl is running in {shown}, on {rival['host']}. Stop it, or choose another --out."
            )
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def _living_rival(self, shown: str) -> dict[str, Any] | None:
        """Another's lease, if it is still being renewed. Watching it needs no agreement between clocks."""
        first = self._read()
        if not self._is_foreign(first):
            return None
        wait = _EXPIRY * _RENEW_SECONDS
        _log.warning("%s is leased to %s. Waiting up to %.0f s to see if that is alive.", shown, first["host"], wait)
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 10)
            lease = self._read()
            if lease != first:
                return lease if self._is_foreign(lease) else None
        return None

    def _read(self) -> dict[str, Any]:
        self._fs.invalidate_cache()
        try:
            return json.loads(self._fs.cat_file(self._path))
        except FileNotFoundError:
            return {}
        except ValueError:  # half written, on a store that writes in place
            return {"holder": "", "host": "an unknown machine"}

    def _write(self) -> None:
        lease = {"holder": self._holder, "host": socket.gethostname(), "renewed": time.time()}
        self._fs.pipe_file(self._path, json.dumps(lease).encode())

    def _is_foreign(self, lease: dict[str, Any]) -> bool:
        return lease.get("holder", self._holder) != self._holder

    def is_held(self) -> bool:
        """Asks the store, because after an outage another process may have taken over."""
        lease = self._read()
        self.is_lost |= bool(lease.get("holder")) and self._is_foreign(lease)
        return not self.is_lost

    def _keep(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # each store has errors of its own, and the mirror reports an outage
                if self.is_held():
                    self._write()

    def release(self) -> None:
        self._released.set()
        self._thread.join(_RELEASE_SECONDS)
        with suppress(Exception):  # then it expires
            if self.is_held():
                self._fs.rm_file(self._path)
