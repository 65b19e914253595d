"""Video decoders that wait, still open, for their next batch. The bounds hold for the whole process."""

import os
import resource
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rl_prep.disk.decoder import Decoder
from rl_prep.disk.remote_file import File

MOST_DECODERS, MOST_BYTES = 64, 512 << 20
_SHARE_OF_DESCRIPTORS = 8


@dataclass(eq=False)
class _Idle:
    path: File
    decoder: Decoder
    owner: weakref.ref[object]


def _most_decoders() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_DECODERS if allowed < 0 else min(MOST_DECODERS, allowed // _SHARE_OF_DESCRIPTORS)


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock, self._idle = threading.Lock(), list[_Idle]()  # the one that has waited longest comes first

    def take(self, owner: object, path: File, first: int) -> Decoder | None:
        """The one that stands closest before frame `first`, so that frames in order need no seek."""
        with self._lock:
            fitting = [idle for idle in self._idle if idle.owner() is owner and idle.path == path]
            if not fitting:
                return None
            best = max(fitting, key=lambda idle: (idle.decoder.coming <= first, idle.decoder.coming))
            self._idle.remove(best)
            return best.decoder

    def give(self, owner: object, path: File, decoder: Decoder) -> None:
        # The garbage collector may run the callback while the lock is held, so it leaves the list alone.
        newest, most = _Idle(path, decoder, weakref.ref(owner, lambda _: decoder.close())), _most_decoders()
        with self._lock:
            self._idle = [idle for idle in self._idle if idle.owner() is not None] + [newest]
            while len(self._idle) > most or sum(idle.decoder.size for idle in self._idle) > MOST_BYTES:
                self._idle.pop(0).decoder.close()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.forget)  # a child would share each descriptor's position with its parent


@contextmanager
def borrowed(owner: object, path: File, first: int) -> Iterator[Decoder]:
    """A decoder for this thread alone. It is closed after a fault, when the pool is full, or when `owner` goes."""
    decoder = _pool.take(owner, path, first) or Decoder(path)
    try:
        yield decoder
    except Exception:
        decoder.close()
        raise
    finally:
        if decoder.is_sound:
            _pool.give(owner, path, decoder)
