"""`python -m tests.fuzzing READER FIRST COUNT` feeds a reader seeded mutations, under caps on memory and time.

It prints the count of each outcome, and the seeds that failed, as JSON.
"""

import importlib
import json
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

MAX_BYTES = 4 << 30  # of address space
MAX_SECONDS = 10  # of processor time, for one input


class TooSlow(BaseException):
    pass


def interrupt(*_):
    raise TooSlow


def main(reader, first, count):
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGPROF, interrupt)
    outcomes, failures = Counter(), {}
    with tempfile.TemporaryDirectory() as folder:
        attempt = importlib.import_module(f"tests.fuzzing.{reader}").prepare(Path(folder))
        for seed in range(first, first + count):
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            try:
                outcomes[attempt(random.Random(seed))] += 1
            except (Exception, TooSlow):
                failures[seed] = traceback.format_exc(-3)
            signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps({"outcomes": outcomes, "failures": failures}))


main(sys.argv[1], *map(int, sys.argv[2:]))
