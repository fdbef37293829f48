"""The logger "shardq8". As Lightning's does, it shows INFO lines unless it is told otherwise."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Writes to stderr for as long as the program has no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("shardq8")
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
