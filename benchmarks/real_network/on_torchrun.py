"""One rank on each host, started as docs/guides/clusters.md says. Host A sorts first, and so has rank 0."""

import sys
import time
from pathlib import Path

from checked_training import assert_same_run, batches_done
from hosts import has_ended, wait_until

RANK_TIMEOUT = 20
SHORT_CUT = 5
LONG_CUT = 70  # This is also longer than torchrun's default read_timeout.
EXIT_SECONDS = 15  # For a rank that has given up to close its collector and exit.
START_LIMIT = 240


class Torchrun:
    """An agent on each host. What they and their ranks write to stderr is shown only if something goes wrong."""

    def __init__(self, link, *arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=host-a:29500", "--rdzv-id=run", "--max-restarts=3"]
        command += ["--rdzv-conf=read_timeout=600"]
        self._logs = [Path(f"{host.name}.log") for host in link.hosts]
        self.agents = []
        for host, log in zip(link.hosts, self._logs, strict=True):
            with log.open("w") as stderr:
                self.agents.append(host.start(*command, "-m", "rank", *arguments, stderr=stderr))

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type is not None:
            for log in self._logs:
                print(f"-- {log}\n{log.read_text()}", file=sys.stderr)

    def ranks(self):
        # Each agent is the child of the nsenter that has started it.
        return [rank for each in self.agents for agent in each.children() for rank in agent.children()]

    def exit_codes(self):
        return [agent.poll() for agent in self.agents]

    def wait_for_batches(self, folder, count):
        wait_until(lambda: batches_done(folder) >= count or any(self.exit_codes()), START_LIMIT, f"batch {count}")
        assert not any(self.exit_codes()), "torchrun has failed"

    def wait_for_success(self):
        wait_until(lambda: None not in self.exit_codes(), START_LIMIT, "torchrun to finish")
        assert self.exit_codes() == [0, 0], "torchrun has failed"

    def all_have_logged(self, text):
        return all(text in log.read_text() for log in self._logs)


def measure_speed(link):
    with Torchrun(link, "exchange") as torchrun:
        torchrun.wait_for_success()


def cut_training(link):
    """The link is so slow that each cut comes while gradients are on it."""
    link.limit(20)
    with Torchrun(link, "train", RANK_TIMEOUT, "ranks-unbroken", "ranks-cut") as torchrun:
        torchrun.wait_for_batches("ranks-cut", 2)
        ranks = torchrun.ranks()
        assert len(ranks) == 2
        link.wait_for_traffic(100_000)
        with link.cut():
            time.sleep(SHORT_CUT)
            done = batches_done("ranks-cut")
        seconds = wait_until(lambda: batches_done("ranks-cut") > done, RANK_TIMEOUT, "the run to go on")
        assert not any(map(has_ended, ranks))
        print(f"After a cut of {SHORT_CUT} s, the same ranks finish their batch in {seconds:.1f} s.")

        torchrun.wait_for_batches("ranks-cut", 5)
        link.wait_for_traffic(100_000)
        with link.cut():
            seconds = wait_until(lambda: all(map(has_ended, ranks)), RANK_TIMEOUT + EXIT_SECONDS, "the ranks to end")
            print(f"With rank_timeout={RANK_TIMEOUT}, both ranks have ended {seconds:.0f} s after a cut.")
            assert torchrun.all_have_logged("has lost the other ranks")
            time.sleep(LONG_CUT - seconds)
            done = batches_done("ranks-cut")
        restored_at = time.monotonic()
        torchrun.wait_for_batches("ranks-cut", done + 1)
        print(f"The link is back after {LONG_CUT} s, and new ranks go on {time.monotonic() - restored_at:.0f} s later.")
        torchrun.wait_for_success()
    assert_same_run("ranks-cut", "ranks-unbroken")
