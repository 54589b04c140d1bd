"""Sends each env its command, to read or set an attribute or to call a method, and gathers the results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..env_groups.attributes import CommandResult, EnvCommand
from ..env_groups.protocol import Applied, EnvHost, InfoNames
from ..processes.backend import Reply, Request, request
from .env_workers import EnvWorkers

Value = TypeVar("Value")


def run_commands(workers: EnvWorkers, commands: Mapping[int, EnvCommand], check: bool = True) -> list[Any]:
    """Return the results in the order of `commands`, whose keys are env indices.

    Raises:
        AttributeError: With `check`, an env lacks its command's name. No env has been touched then.
        EnvError: A command raised. That may be the caller's mistake, so the worker is not replaced.
    """
    workers.ensure_ready()
    if check:
        check_commands(workers, commands)
    results, error = apply_commands(workers, commands)
    if error is not None:
        raise error
    return [results[index].value for index in commands]


def check_commands(workers: EnvWorkers, commands: Mapping[int, EnvCommand]) -> None:
    ask_by_env(workers, commands, lambda own: request(EnvHost.check_commands, own))


def apply_commands(workers: EnvWorkers, commands: Mapping[int, EnvCommand]) -> Applied:
    results: dict[int, CommandResult] = {}
    errors = []
    with workers.interruptible():
        replies = ask_by_env(workers, commands, lambda own: request(EnvHost.apply_commands, own))
        for worker_index, (applied, report) in replies.items():
            workers.add_report(worker_index, report)
            results |= applied.results
            if applied.error is not None:
                errors.append(applied.error)
        for env_index in results:
            command = commands[env_index]
            if command.is_set:
                workers.remember_attr(env_index, command.name, command.value)
    return Applied(results, errors[0] if errors else None)


def ask_by_env(
    workers: EnvWorkers, by_env: Mapping[int, Value], make_request: Callable[[dict[int, Value]], Request[Reply]]
) -> dict[int, Reply]:
    """Ask each worker that has any of these envs, with a request that is made from its own envs' entries."""

    def request_for(worker_index: int) -> Request[Reply]:
        env_indices = workers.shards[worker_index].indices
        return make_request({index: by_env[index] for index in env_indices if index in by_env})

    return workers.ask(request_for, workers.workers_of(by_env))


def gather_info_names(workers: EnvWorkers) -> list[InfoNames]:
    replies = workers.ask(lambda _: request(EnvHost.info_names))
    return [names for reply in replies.values() for names in reply]
