"""Tells a router's other processes whose requests wait here, and with what priority.

A full queue needs that to see whether a new request has more right to wait than those in another process.
"""

from collections import Counter

from pdserve.router.dispatch.unanswered import Kind
from pdserve.router.server.multiprocess.board import WAITING_KINDS, Board, Topic


class SharedWaiting:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._topic = Topic(board, WAITING_KINDS, dict[str, list[tuple[Kind, int]]])

    def publish(self, by_model: dict[str, Counter[Kind]]) -> None:
        self._topic.publish({model: list(counts.items()) for model, counts in by_model.items()})

    def elsewhere(self, model: str) -> Counter[Kind]:
        rows = (self._topic.read(index) for index in self._board.siblings if self._board.heartbeats(index))
        return sum((Counter(dict(row.get(model, ()))) for row in rows), Counter())
