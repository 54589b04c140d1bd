"""Runs contestants, each in a process of its own, and gives them turns on the whole machine."""

import contextlib
import dataclasses
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

PATIENCE = 180  # seconds; a peer with a process for each env imports torch in all of them


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    function: str  # in contestants.py
    workload: str
    workers: int
    options: dict = dataclasses.field(default_factory=dict)
    num_envs: int | None = None
    source: str | None = None  # a folder to import rollspec from
    rest: float = 0.0  # seconds for which it keeps the cores busy after a turn


class Runner:
    """Construction returns once the contestant has its first batch. Raises if it cannot run."""

    def __init__(self, entry):
        start = time.perf_counter()
        self._rest = entry.rest
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, __file__, json.dumps(dataclasses.asdict(entry))]
        pipe = subprocess.PIPE
        environ = os.environ | ({"PYTHONPATH": entry.source} if entry.source else {})
        self._process = psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, env=environ)
        self._read()
        self.first_batch = time.perf_counter() - start

    def _read(self):
        answered = select.select([self._process.stdout], [], [], PATIENCE)[0]
        if not answered or not (line := self._process.stdout.readline()):
            # TorchRL waits for ever on a worker that has failed.
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            self._log.seek(0)
            raise RuntimeError((self._log.read().strip().splitlines() or ["no answer"])[-1])
        return float(line)

    def rate(self, seconds):
        print(seconds, file=self._process.stdin, flush=True)
        rate = self._read()
        time.sleep(self._rest)
        return rate

    def megabytes(self):
        """PSS of all its processes. Other Python processes would take a share of the libraries' pages."""
        family = [self._process, *self._process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family) / 1e6

    def close(self):
        self._process.communicate()
        self._log.close()


def race(entries, rounds, seconds, trials=0):
    """Return each entry's rate in every round, or why it could not run.

    Of entries with one name, only the best in some trial rounds races; the others get no rates.
    """
    runners, results = {}, {}
    with contextlib.ExitStack() as stack:
        for number, entry in enumerate(entries):
            try:
                runners[number] = stack.enter_context(contextlib.closing(Runner(entry)))
                results[number] = []
            except RuntimeError as error:
                results[number] = str(error)
        for name in {entry.name for entry in entries} if trials else ():
            if len(rivals := [number for number in runners if entries[number].name == name]) > 1:
                tried = [[runners[number].rate(seconds) for number in rivals] for _ in range(trials)]
                best = max(zip(map(sum, zip(*tried, strict=True)), rivals, strict=True))[1]
                runners = {
                    number: runner for number, runner in runners.items() if number == best or number not in rivals
                }
        for turn in range(rounds):
            for number in list(runners)[:: -1 if turn % 2 else 1]:
                time.sleep(0.05)  # for the last one's threads to stop spinning
                results[number].append(runners[number].rate(seconds))
    return [results[number] for number in range(len(entries))]


def footprint(entry):
    """Return seconds from launch to the first batch, and megabytes a few batches later."""
    with contextlib.closing(Runner(entry)) as runner:
        for _ in range(2):
            runner.rate(1e-3)
        return runner.first_batch, runner.megabytes()


def ratio(ours, theirs):
    """The median of the rounds' ratios, which the machine's drift cancels out of."""
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def spread(values, digits=0):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def serve(entry):
    import contestants
    from workloads import TEAMS, WORKLOADS

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    workload = (WORKLOADS | TEAMS)[entry.workload]
    workload = dataclasses.replace(workload, num_envs=entry.num_envs or workload.num_envs)
    with contextlib.closing(getattr(contestants, entry.function)(workload, entry.workers, **entry.options)) as batches:
        print(next(batches), file=replies, flush=True)
        for seconds in sys.stdin:
            print(contestants.rate(batches, float(seconds)), file=replies, flush=True)


if __name__ == "__main__":
    serve(Entry(**json.loads(sys.argv[1])))
