"""Shares each replica's window among the processes of a machine.

Each process takes a numbered seat, and keeps a row in one file: whether it has requests waiting or
is fetching some, and how many places it holds in each window. It reads the others' rows to work out
its own share.
"""

import itertools
import math
import os
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from beam_llm.core.locks import try_lock

SYNC_SECS = 0.1
# A row this old is that of a process that was killed or stopped.
_STALE_SECS = 5
# With fewer, replicas often have no process of their own, and others split their prefixes to feed them.
_FEEDERS_A_REPLICA = 5


class Claim(NamedTuple):
    is_waiting: bool
    held: Sequence[int]
    is_fetching: bool = False


def is_crowded(others: Mapping[int, Claim], replicas: int) -> bool:
    """Whether other processes have, or are fetching, all the work that the machine needs for now."""
    waiting = sum(claim.is_waiting for claim in others.values())
    fetching = sum(claim.is_fetching and not claim.is_waiting for claim in others.values())
    return waiting > 0 and waiting + fetching >= _FEEDERS_A_REPLICA * replicas


def share_windows(seat: int, others: Mapping[int, Claim], limits: Sequence[int], window: int) -> list[int]:
    """The places that `seat` may fill on each replica. One whose limit is 0 is down.

    A process keeps to one replica, so that its prefixes are computed once. It also feeds those that
    no other process has requests for, once they run short.
    """
    waiting = sorted([seat, *(other for other, claim in others.items() if claim.is_waiting)])
    up = [replica for replica, limit in enumerate(limits) if limit]
    homes = [each % len(up) for each in waiting] if up else []
    shares = [0] * len(limits)
    for place, replica in enumerate(up):
        feeders = homes.count(place)
        if seat % len(up) == place if feeders else waiting[place % len(waiting)] == seat:
            free = window - sum(claim.held[replica] for claim in others.values())
            if feeders or free > window / 2:
                shares[replica] = max(0, min(math.ceil(window / max(feeders, 1)), free))
    return shares


class Seat:
    """This process's row in the table of `folder`."""

    def __init__(self, folder: Path, replicas: int) -> None:
        for self.number in itertools.count():
            self._lock = (folder / f"seat-{self.number}").open("a")
            if try_lock(self._lock):
                break
            self._lock.close()
        self._row = struct.Struct(f"d??{replicas}I")
        self._replicas = replicas
        self._table = os.open(folder / f"seats-{replicas}", os.O_RDWR | os.O_CREAT, 0o600)

    def others(self) -> dict[int, Claim]:
        """The claims of the other processes that have requests."""
        size, now = os.fstat(self._table).st_size, time.time()
        rows = self._row.iter_unpack(os.pread(self._table, size - size % self._row.size, 0))
        return {
            number: Claim(is_waiting, held, is_fetching)
            for number, (written, is_waiting, is_fetching, *held) in enumerate(rows)
            if number != self.number
            and abs(now - written) < _STALE_SECS
            and any((is_waiting, is_fetching, *held))
        }

    def publish(self, claim: Claim) -> None:
        row = self._row.pack(time.time(), claim.is_waiting, claim.is_fetching, *claim.held)
        os.pwrite(self._table, row, self.number * self._row.size)

    def close(self) -> None:
        self.publish(Claim(False, [0] * self._replicas))
        os.close(self._table)
        self._lock.close()
