"""The account of messages that were dropped."""

import logging
from collections import Counter

log = logging.getLogger(__name__)


class Rejections:
    def __init__(self, agent: str) -> None:
        self.counts: Counter[str] = Counter()  # by sender
        self.reasons: dict[str, str] = {}  # the last for each
        self._agent = agent

    def add(self, sender: str, what: str, error: Exception | str) -> None:
        self.counts[sender] += 1
        self.reasons[sender] = f"{self._agent} dropped {what} from {sender}: {str(error)[:300]}"
        # At the 1st, 2nd, 4th... so that a broken neighbour cannot fill the log.
        if self.counts[sender].bit_count() == 1:
            log.warning(self.reasons[sender])
