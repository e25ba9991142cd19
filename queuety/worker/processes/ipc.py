"""How a worker's processes talk to each other: by sockets, and by shared memory."""

import math
import mmap
import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import IntEnum
from itertools import count
from typing import Self
from weakref import WeakSet

from queuety.jobs.context import Claim, ClaimKey, Stage
from queuety.jobs.lifecycle import Outcome

CELLS = 2**16
_LENGTH = struct.Struct("Q")
_READ_SIZE = 2**16

_links: "WeakSet[Link]" = WeakSet()


class Link:
    """One end of a socket that carries pickled messages between two processes."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # The project may have set a default timeout for sockets.
        end.set_inheritable(False)
        self._socket = end
        self._readable = select.poll()
        self._readable.register(end, select.POLLIN)
        self._sending = threading.Lock()
        self._inbox = bytearray()
        self._outbox = bytearray()
        #: The links that came with messages. Each is None if no descriptor was free to take it.
        self.attachments: deque[Link | None] = deque()
        #: Whether the other end has closed, so that nothing more will be received.
        self.has_ended = False
        _links.add(self)

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, attachment: "Link | None" = None) -> bool:
        """Send a message, waiting for room if need be. Return False if the other end is gone."""
        data = _frame(message)
        with self._sending, suppress(OSError):
            if attachment:
                data = data[socket.send_fds(self._socket, [data], [attachment.fileno()]) :]
            self._socket.sendall(data)
            return True
        return False

    def post(self, message: object) -> None:
        """Send a message without ever waiting. What does not fit is sent by a later `flush`.

        From then on this end cannot `send`, or `receive` without a timeout.
        """
        with suppress(OSError):
            self._socket.setblocking(False)  # macOS ignores MSG_DONTWAIT in a send.
        self._outbox += _frame(message)
        self.flush()

    def flush(self) -> bool:
        """Send what was posted, as far as there is room. Return whether all of it has gone."""
        with suppress(OSError):
            while self._outbox:
                del self._outbox[: self._socket.send(self._outbox)]
        return not self._outbox

    def receive(self, timeout: float | None = 0) -> list[object]:
        """Return the complete messages that have come, waiting up to `timeout` for any data."""
        messages: list[object] = []
        while not self.has_ended and (timeout is None or self._readable.poll(1000 * timeout)):
            if self._read() < _READ_SIZE and not self.attachments:
                break
            timeout = 0
        inbox, start = self._inbox, _LENGTH.size
        while len(inbox) >= start and len(inbox) >= (end := start + _LENGTH.unpack_from(inbox)[0]):
            messages.append(pickle.loads(inbox[start:end]))
            del inbox[:end]
        return messages

    def _read(self) -> int:
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._socket, _READ_SIZE, 1)
        except OSError:
            data, descriptors, flags = b"", [], 0
        self.attachments.extend(Link(socket.socket(fileno=each)) for each in descriptors)
        if flags & socket.MSG_CTRUNC:
            self.attachments.append(None)
        self._inbox += data
        self.has_ended = not data
        return len(data)

    def stop_receiving(self) -> None:
        """End `receive` in any thread, once it has returned what has already come."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self.has_ended = True
        with suppress(OSError):
            self._socket.close()


def _frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def close_links(kept: Collection[Link] = ()) -> None:
    """Close the links that a fork has copied, so that each ends when its real owner dies."""
    for link in list(_links):
        if link not in kept:
            link.close()


class Phase(IntEnum):
    """What a handler process is doing."""

    IDLE = 0
    BUSY = 1
    EXITING = 2


class SharedStatus:
    """Memory that a child writes and its parent reads, even if the child is stuck or dead.

    It has a cell for each claim that the child holds, which says how far the attempt has got.
    """

    def __init__(self, cells: int = 1) -> None:
        memory = memoryview(mmap.mmap(-1, 16 + 17 * cells))
        self._times = memory[:16].cast("d")
        self._keys = memory[16 : 16 + 16 * cells].cast("q")
        self._stages = memory[16 + 16 * cells :]
        self.deadline = math.inf

    @property
    def deadline(self) -> float:
        """The monotonic time by which the child must have done what it is doing."""
        return self._times[0]

    @deadline.setter
    def deadline(self, moment: float) -> None:
        self._times[0] = moment

    @property
    def phase(self) -> Phase:
        return Phase(int(self._times[1]))

    @phase.setter
    def phase(self, phase: Phase) -> None:
        self._times[1] = phase

    def track(self, claim: Claim, cell: int = 0) -> None:
        """Give a claim a cell, which its attempt then keeps up to date."""
        claim.stage = self._stages[cell : cell + 1]
        claim.stage[0] = Stage.WAITING
        self._keys[2 * cell], self._keys[2 * cell + 1] = claim.job.id, claim.job.token or 0

    def key(self, cell: int = 0) -> ClaimKey:
        return self._keys[2 * cell], self._keys[2 * cell + 1]

    def stages(self) -> dict[ClaimKey, Stage]:
        """Return the stage of each attempt that has begun."""
        used = enumerate(bytes(self._stages).rstrip(b"\0"))
        return {self.key(cell): Stage(stage) for cell, stage in used if stage}


class Cells:
    """Gives each claim of a worker process a cell, until its outcome is recorded."""

    def __init__(self, status: SharedStatus) -> None:
        self._status = status
        self._in_use: dict[ClaimKey, int] = {}
        self._released: list[int] = []
        self._unused = count()

    @property
    def free(self) -> int:
        return CELLS - len(self._in_use)

    def assign(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            cell = self._released.pop() if self._released else next(self._unused)
            self._in_use[claim.key] = cell
            self._status.track(claim, cell)

    def release(self, recorded: Iterable[Outcome]) -> None:
        for outcome in recorded:
            if (cell := self._in_use.pop((outcome.job.id, outcome.job.token), None)) is not None:
                self._released.append(cell)


def wait_for_any(sources: Collection[object], seconds: float) -> list[int]:
    """Sleep until some of these descriptors or links can be read, and return their descriptors."""
    readable = select.poll()
    for source in sources:
        readable.register(source, select.POLLIN)  # type: ignore[arg-type]
    return [descriptor for descriptor, _ in readable.poll(math.ceil(1000 * max(0, seconds)))]


class WakeupPipe:
    """Wakes a thread that waits on descriptors. Any thread or signal handler may call `wake`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        with suppress(OSError):  # The pipe is full already, or its reader has closed it.
            self._writer.send(b".")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
