"""Follows one of the soak's programs, and checks that it keeps running within its limits."""

import json
import signal
import time

from vgpud import paths

# A tenant that is throttled, or that yields to a higher priority, gets its guarantee in bursts.
STALL_SECONDS = {"high": 2, "normal": 10, "low": 10}
# When the daemon restarts, the released shim can stall even a tenant of high priority for seconds.
RELEASED_SHIM_STALL_SECONDS = 10
# To end a job, the daemon searches all of the machine's processes in a thread. That takes
# seconds while it also answers hundreds of scrapes.
TIME_LIMIT_LATENESS_SECONDS = 5


def load_command(seconds):
    """The program asks for more memory than it may have, and reports every 50 ms."""
    return [paths.SAMPLE_LOAD, *f"--memory-mib 20000 --report-ms 50 --seconds {seconds}".split()]


class Load:
    def __init__(self, name, limit, priority, log, spawn, time_limit=None):
        self.name = name
        self.limit = limit
        self.priority = priority
        self.time_limit = time_limit
        self.leave = lambda: None
        self.longest_stall = 0.0
        self.allowed_stall = STALL_SECONDS[priority]
        self.lateness = 0.0
        self.weights = {1.0}
        """This holds the last weight that was acknowledged, and later ones that got no answer."""
        self._log = log
        self._read_bytes = 0
        self._first_report = None
        self._first_beat = self._last_beat = None
        self._asked_at = time.monotonic()
        with log.open("w") as output, log.with_suffix(".err").open("w") as errors:
            self.process = spawn(stdout=output, stderr=errors)

    @property
    def errors(self):
        return self._log.with_suffix(".err").read_text()

    @property
    def has_started(self):
        return b"\n" in self._log.read_bytes()

    def _read_reports(self):
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            *lines, _ = log.read().split(b"\n")
        for line in lines:
            self._read_bytes += len(line) + 1
            report = json.loads(line)
            if self._first_report is None:
                self._first_report = report
                continue
            beat = report["at_ns"] / 1e9
            self.longest_stall = max(self.longest_stall, beat - (self._last_beat or beat))
            self._first_beat = self._first_beat or beat
            self._last_beat = beat

    def check(self, truth, outage_seconds):
        status, now = self.process.poll(), time.monotonic()
        self._read_reports()
        assert self._first_report["refused"], self.name
        if status is None and self._last_beat:
            self.longest_stall = max(self.longest_stall, now - self._last_beat)
        assert self.longest_stall < self.allowed_stall, (self.name, self.longest_stall)
        peaks = [truth.of(self.process.pid, card).peak_bytes for card in range(len(truth.cards))]
        assert max(peaks) <= self.limit, (self.name, self._first_report, peaks)
        if self.time_limit and status == -signal.SIGTERM:
            assert now - self._asked_at >= self.time_limit, f"{self.name} was ended early"
        else:
            assert status in (None, 0, -signal.SIGKILL), self.errors
        if self.time_limit and self._last_beat:
            self.lateness = self._last_beat - self._first_beat - self.time_limit - outage_seconds
            assert self.lateness < TIME_LIMIT_LATENESS_SECONDS, f"{self.name} ran too long"
