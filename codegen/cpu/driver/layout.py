"""The words that the builtin and the pool share with their caller, who needs no code generator to fill them in."""

from __future__ import annotations

from enum import IntEnum

MAX_ARGUMENTS = 256  # of one kernel
MAX_THREADS = 256
MAX_BUFFER_BYTES = 1 << 46

# The builtin's further statuses. Nothing has run after either.
UNFIT = -1  # the inputs are not contiguous arrays of the right number, types and ranks
NEEDS_WORKSPACE = -2

C_CONTIGUOUS, WRITEABLE = 0x1, 0x400


class Frame(IntEnum):
    """What the builtin knows of a context. A `Signature` follows for each input, and then for each output."""

    CONTEXT = 0
    DIMS = 1  # room for the two arguments of `hybrid_run`
    BUFFERS = 2
    INPUTS = 3
    OUTPUTS = 4
    BUDGET = 5  # the cycles for which a call keeps the GIL; at 0 it returns before its first launch instead
    ARRAY_TYPE = 6
    ALLOCATORS = 7  # of small and of large outputs; they take a shape and a type
    HEADER = 9


class Signature(IntEnum):
    DTYPE = 0
    RANK = 1
    FLAGS = 2  # that an input must have
    SHAPE = 3  # an output's registers
    BYTES = 4
    LENGTH = 5


class Pool(IntEnum):
    """Words that different threads write are a cache line or two apart."""

    SPINS = 0  # after which an idle worker sleeps
    YIELD = 1  # void (void): gives up the core
    NEW_LOCK = 2  # void *(void): a lock that any thread may release
    ACQUIRE = 3  # int (void *lock, int wait), where wait is 1
    RELEASE = 4  # void (void *lock)
    START_THREAD = 5  # void (void (*function)(void *), void *argument)
    WORKERS = 6
    STOPPING = 7  # once it is set, a worker that is awake returns
    CURRENT_CPU = 8  # these three are `LINUX_FUNCTIONS`, and null on other systems
    GET_AFFINITY = 9
    SET_AFFINITY = 10
    TAKEN = 16
    UNFINISHED = 32
    JOB = 48
    ARGUMENTS = 57
    SEATS = 64 + MAX_ARGUMENTS


LINUX_FUNCTIONS = {
    Pool.CURRENT_CPU: "sched_getcpu",
    Pool.GET_AFFINITY: "sched_getaffinity",
    Pool.SET_AFFINITY: "sched_setaffinity",
}


class Seat(IntEnum):
    """One for each thread; the caller has the first."""

    RANGE = 0  # the next task in the low half, and the end in the high half
    ASLEEP = 1
    LOCK = 2
    POOL = 3
    NUMBER = 4
    CALLERS_CPU = 5  # when it last started or woke this worker
    OWNER = 6  # from here on, for whoever starts the thread
    LENGTH = 16
