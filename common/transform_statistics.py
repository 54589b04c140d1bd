"""The statistics of TorchRL's `VecNormV2`, when its copies are in several envs and processes."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# They are read and set as an env's attribute of this name, so they are saved and carried wherever those are.
STATISTICS = "rollspec.statistics"
POLICY_ATTRIBUTE = "env_statistics"
_BASE = "rollspec_base"  # on a transform: its statistics when they were last set
Arrays = dict[str, Any]  # "loc", "var" and "count" of each key, as `get_extra_state` names them


def statistics_of(policy: Any) -> dict[str, Any] | None:
    """Those of the envs that the policy last collected on, if they have any."""
    return getattr(policy, POLICY_ATTRIBUTE, None)


def attach_statistics(policy: Any, env_attrs: Mapping[str, Any]) -> None:
    """Keep the statistics among these attributes, if any, on the policy, which is of no use without them."""
    if STATISTICS in env_attrs:
        with contextlib.suppress(AttributeError):  # A method, or None, takes no attributes.
            setattr(policy, POLICY_ATTRIBUTE, env_attrs[STATISTICS])


def with_frozen_statistics(env_attrs: Mapping[str, Any], policy: Any) -> dict[str, Any]:
    """The attributes for an evaluation. Statistics that are among them go before the policy's."""
    statistics = env_attrs.get(STATISTICS)
    if not statistics:
        statistics = statistics_of(policy)
    if not statistics:
        return dict(env_attrs)
    return {**env_attrs, STATISTICS: statistics | {"frozen": True}}


def without_statistics(env_attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in env_attrs.items() if name != STATISTICS}


def fits_reading(statistics: Mapping[str, Any], reading: Sequence[Any]) -> bool:
    """Whether these statistics are of as many transforms as an env's reading from `read_statistics` is."""
    return len(statistics["normalizers"]) == len(reading)


def normalizers(env: Any) -> list[Any]:
    """Of a TorchRL env, or of the one that a stand-in holds as `torchrl_env`."""
    if (envs := sys.modules.get("torchrl.envs")) is None:
        return []
    env = getattr(env, "__dict__", {}).get("torchrl_env", env)
    found = (
        [part for part in env.modules() if isinstance(part, envs.VecNormV2)] if isinstance(env, envs.EnvBase) else []
    )
    return [part for part in found if part.stateful]


def _tensors(normalizer: Any) -> Mapping[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # that it has none yet
        return normalizer.get_extra_state()  # type: ignore[no-any-return]


def _arrays(normalizer: Any) -> Arrays:
    return {name: tensor.numpy(force=True).copy() for name, tensor in _tensors(normalizer).items()}


def is_blank(normalizer: Any) -> bool:
    return not any(array.any() for array in _arrays(normalizer).values())


def note_initial_statistics(env: Any) -> None:
    """Before its first reset: what it was built with is common to all copies."""
    for normalizer in normalizers(env):
        vars(normalizer).setdefault(_BASE, _arrays(normalizer))


def note_loaded_statistics(env: Any) -> None:
    """After `load_state_dict`: what was loaded is common to all copies."""
    for normalizer in normalizers(env):
        vars(normalizer)[_BASE] = _arrays(normalizer)


def read_statistics(env: Any) -> list[dict[str, Any]]:
    """What `merge_statistics` takes."""
    return [
        {
            "decay": normalizer.decay,
            "base": vars(normalizer).get(_BASE, {}),
            "now": _arrays(normalizer),
            "memory": (os.getpid(), *(tensor.data_ptr() for tensor in _tensors(normalizer).values())),
            "captured": {
                name: getattr(tensor, "rollspec_number", None) for name, tensor in _tensors(normalizer).items()
            },
        }
        for normalizer in normalizers(env)
    ]


def write_statistics(env: Any, value: Mapping[str, Any]) -> None:
    """`value` has `normalizers`, and `frozen` for an evaluation."""
    for normalizer, arrays in zip(normalizers(env), value["normalizers"], strict=False):
        given = {name: sys.modules["torch"].tensor(np.array(array)) for name, array in arrays.items()}
        if (own := _tensors(normalizer)) and not value.get("frozen"):
            for name, tensor in own.items():
                tensor.copy_(given[name])
        elif given:  # in tensors of its own, since a frozen copy must leave those that it shares alone
            with warnings.catch_warnings(action="ignore"):
                normalizer.set_extra_state(given)
            normalizer.initialized.fill_(True)
        vars(normalizer)[_BASE] = copy.deepcopy(arrays)
        if value.get("frozen"):
            normalizer.freeze()


def merge_statistics(
    readings: Sequence[Sequence[Mapping[str, Any]]], captured: Sequence[Any] = (), latest: Any = None
) -> dict[str, Any]:
    """What one copy would hold had it seen all that each has since the last merge.

    `latest` is that of the last merge, if these copies have not all been given it. Statistics that live in the
    caller's `captured` tensors, as an `EnvCreator`'s do, are written back there.
    """
    merged = []
    for place, copies in enumerate(zip(*readings, strict=False)):
        distinct = list({each["memory"]: each for each in copies if each["now"]}.values())
        base = copies[0]["base"] if latest is None else latest["normalizers"][place]
        merged.append(arrays := _merged(distinct, base) if distinct else {})
        for name, number in copies[0]["captured"].items():
            if number is not None and number < len(captured):
                captured[number].copy_(sys.modules["torch"].as_tensor(arrays[name]))
    return {"normalizers": merged}


def _merged(copies: Sequence[Mapping[str, Any]], base: Arrays) -> Arrays:
    """A copy's value mixes its base with the mean of its own data, in shares that follow from the counts."""
    decay, merged = copies[0]["decay"], {}

    def share(before: int, steps: int) -> float:
        return float(decay**steps if decay != 1 else before / (before + steps))

    for name, like in copies[0]["now"].items():
        counter = re.sub("^(loc|var)", "count", name)
        total, count = np.zeros(like.shape), 0
        for each in copies:
            before = int(each["base"].get(counter, 0))
            if (steps := int(each["now"][counter]) - before) > 0:
                kept = share(before, steps)
                total += (
                    steps
                    * (each["now"][name].astype(float) - kept * np.float64(each["base"].get(name, 0)))
                    / (1 - kept)
                )
                count += steps
        value, before = base.get(name, like * 0), int(base.get(counter, 0))
        if name == counter:
            value = before + count
        elif count:
            value = share(before, count) * value + (1 - share(before, count)) * total / count
        merged[name] = np.asarray(value, like.dtype)
    return merged
