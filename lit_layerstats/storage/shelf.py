"""The parts of one kind that one attempt writes."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from lit_layerstats.storage.folder import Folder
from lit_layerstats.storage.history_format import Kind, part_name

T = TypeVar("T")
# A run writes a part every few seconds. Once there are this many small parts, the next one replaces them all.
MOST_SMALL_PARTS, _FEWEST_TO_JOIN = 32, 4


class Shelf(Generic[T]):
    """Owns the blocks that wait to be written, and those of the latest small parts, until these have been joined."""

    def __init__(self, kind: Kind, encode: Callable[[Sequence[T]], bytes]) -> None:
        self.kind, self._encode = kind, encode
        self.parts_written = self.waiting_bytes = 0
        self._waiting: deque[tuple[int, T, int]] = deque()
        self._small_parts: list[str] = []
        self._their_blocks: list[T] = []
        self._their_bytes = 0

    def add(self, step: int, block: T, nbytes: int) -> None:
        self._waiting.append((step, block, nbytes))
        self.waiting_bytes += nbytes

    def trim(self, most_bytes: int) -> None:
        """Drop the oldest steps, each one whole, but never the newest."""
        while self.waiting_bytes > most_bytes and (oldest := self._waiting[0][0]) != self._waiting[-1][0]:
            while self._waiting[0][0] == oldest:
                self.waiting_bytes -= self._waiting.popleft()[2]

    def write(self, folder: Folder, attempt: int, part_bytes: int) -> None:
        if not self._waiting:
            return
        name, new = part_name(self.kind, attempt, self.parts_written), [block for _, block, _ in self._waiting]
        is_full = self._their_bytes + self.waiting_bytes >= part_bytes
        joins = len(self._small_parts) >= (_FEWEST_TO_JOIN if is_full else MOST_SMALL_PARTS)
        folder.write(name, self._encode(self._their_blocks + new if joins else new))
        # A crash from here on leaves rows that stand twice, and of those a reader takes the later.
        for replaced in self._small_parts if joins else ():
            folder.discard(replaced)
        if is_full:
            self._small_parts, self._their_blocks, self._their_bytes = [], [], 0
        else:
            self._small_parts = [name] if joins else [*self._small_parts, name]
            self._their_blocks += new
            self._their_bytes += self.waiting_bytes
        self._waiting.clear()
        self.parts_written, self.waiting_bytes = self.parts_written + 1, 0

    def join(self, folder: Folder, attempt: int) -> None:
        """Replace the small parts with one."""
        if len(self._small_parts) > 1:
            name = part_name(self.kind, attempt, self.parts_written)
            folder.write(name, self._encode(self._their_blocks))
            self.parts_written += 1
            for replaced in self._small_parts:
                folder.discard(replaced)
            self._small_parts = [name]
