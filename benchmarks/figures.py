"""Timings beside their baselines and peers, and their tables."""

from dataclasses import dataclass
from functools import partial

from harness import print_table, time_interleaved

TIMINGS = []
NOTICEABLE_SECONDS = 0.1
"""Seconds from which a user notices waiting."""


@dataclass
class Timing:
    """Seconds for this package, and for a lower bound (`floor`), a peer or both."""

    work: str
    input: str
    seconds: float
    floor: float | None = None
    peer: float | None = None

    @property
    def is_slow(self):
        return self.seconds > NOTICEABLE_SECONDS and self.slowness > 1

    @property
    def slowness(self):
        """Above 1: under twice its peer's speed or, lacking one, over ten floors."""
        return self.seconds / (self.peer / 2 if self.peer else 10 * self.floor)

    def __str__(self):
        ratios = [f"{self.seconds / self.floor:.1f}x floor"] if self.floor else []
        ratios += [f"{self.peer / self.seconds:.1f}x peer"] if self.peer else []
        return f"{1000 * self.seconds:.0f} ({', '.join(ratios)})"


def record_timing(work, input, call, repeats=3, slow_peer=None, **others):
    """Time `call` against a `peer` or a `floor`.

    `slow_peer` runs only where `call` is far from its floor.
    """
    calls = {
        k: partial(call_and_discard, f)
        for k, f in {"seconds": call, **others}.items()
        if f
    }
    timing = Timing(work, input, **time_interleaved(calls, repeats)[0])
    if slow_peer and timing.slowness > 1 and input != "one slice":
        timing.peer = time_interleaved({"peer": slow_peer}, 1, warm_up=False)[0]["peer"]
    TIMINGS.append(timing)


def call_and_discard(call):
    call()


def print_timings(title, start):
    rows = {}
    for timing in TIMINGS[start:]:
        rows.setdefault(timing.work, {"": timing.work})[timing.input] = str(timing)
    print_table(list(rows.values()), f"{title}, in ms")


def print_slowest():
    worst = sorted(TIMINGS, key=lambda timing: -timing.slowness)
    slow_timings = [f for f in worst if f.is_slow]
    if slow_timings:
        rows = [{"work": f.work, "input": f.input, "ms": str(f)} for f in slow_timings]
        print_table(rows, "Over 0.1 s, and over 10x its floor or under 2x its peer")
