"""Keeping one set of statistics for TorchRL's `VecNormV2`, though each env has its own copy of that transform.

Between batches, the caller takes a reading of every env (`read_statistics`), works out what a single transform would
hold had it seen all of their data (`merge_statistics`), and gives that to every env (`write_statistics`). Each copy
remembers what it was last given, as its baseline, so that no data is counted twice.

The merged statistics are also kept on the policy, which acts well only on observations that are normalised with them.
An evaluation takes them from there, and freezes them. A normalizer, in this module, is one `VecNormV2`.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from .captured_tensors import captured_index

if TYPE_CHECKING:
    from torch import Tensor
    from torchrl.envs import VecNormV2

# The statistics are read and set as if they were an env's attribute of this name. They are therefore saved, and set
# again after a restart, along with the attributes that the user has set.
STATISTICS = "rollspec.statistics"
POLICY_ATTRIBUTE = "env_statistics"
_BASELINE_ATTRIBUTE = "rollspec_base"

# One normalizer's statistics, by the names that its `get_extra_state` gives them. For each key that it normalises there
# is a name that begins with "loc" (the mean), one with "var" (the mean square), and one with "count".
NormalizerState = dict[str, NDArray[Any]]


class Statistics(TypedDict):
    """The statistics of all of an env's normalizers, in order. This is the form that is stored."""

    normalizers: list[NormalizerState]
    frozen: NotRequired[bool]  # An env that is given frozen statistics stops updating them.


class NormalizerReading(NamedTuple):
    """What one copy of a normalizer reports for a merge."""

    decay: float
    baseline: NormalizerState
    current: NormalizerState  # It is empty until the copy has seen an observation.
    memory_id: tuple[int, ...]  # It is equal for copies that update the very same tensors.
    captured_indices: dict[str, int]  # It says which statistics are copies of the caller's captured tensors.


# On the policy


def statistics_of(policy: object) -> Statistics | None:
    """Return the statistics of the envs that the policy last collected on, or None if those have no normalizer."""
    return getattr(policy, POLICY_ATTRIBUTE, None)


def attach_statistics(policy: object, env_attrs: Mapping[str, Any]) -> None:
    """If there are statistics among these env attributes, keep them on the policy."""
    if STATISTICS in env_attrs:
        with contextlib.suppress(AttributeError):  # A method, or None, takes no attributes.
            setattr(policy, POLICY_ATTRIBUTE, env_attrs[STATISTICS])


def with_frozen_statistics(env_attrs: Mapping[str, Any], policy: object) -> dict[str, Any]:
    """Return the env attributes for an evaluation. If they have no statistics, those of the policy are added."""
    statistics = env_attrs.get(STATISTICS)
    if not statistics:
        statistics = statistics_of(policy)
    if not statistics:
        return dict(env_attrs)
    return {**env_attrs, STATISTICS: statistics | {"frozen": True}}


def without_statistics(env_attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in env_attrs.items() if name != STATISTICS}


# In an env


def normalizers(env: Any) -> list[VecNormV2]:
    """Return the normalizers that keep statistics in a TorchRL env, or in an adapter's `torchrl_env`.

    Any other env has none.
    """
    torchrl_envs = sys.modules.get("torchrl.envs")
    if torchrl_envs is None:
        return []
    env = getattr(env, "__dict__", {}).get("torchrl_env", env)
    if not isinstance(env, torchrl_envs.EnvBase):
        return []
    return [module for module in env.modules() if isinstance(module, torchrl_envs.VecNormV2) and module.stateful]


def is_blank(normalizer: VecNormV2) -> bool:
    """Whether it has neither seen data nor been given statistics."""
    return not any(array.any() for array in _state_of(normalizer).values())


def note_initial_statistics(env: Any) -> None:
    """Call this before an env's first reset. What it was built with is common to all copies, and so is its baseline."""
    for normalizer in normalizers(env):
        if _BASELINE_ATTRIBUTE not in vars(normalizer):
            _set_baseline(normalizer, _state_of(normalizer))


def note_loaded_statistics(env: Any) -> None:
    """Call this after an env's `load_state_dict`. What it loaded is common to all copies, and so is its baseline."""
    for normalizer in normalizers(env):
        _set_baseline(normalizer, _state_of(normalizer))


def read_statistics(env: Any) -> list[NormalizerReading]:
    """Take a reading of each of the env's normalizers, for `merge_statistics`."""
    return [_read_normalizer(normalizer) for normalizer in normalizers(env)]


def _read_normalizer(normalizer: VecNormV2) -> NormalizerReading:
    tensors = _tensors_of(normalizer)
    addresses = [tensor.data_ptr() for tensor in tensors.values()]
    captured_indices = {}
    for name, tensor in tensors.items():
        index = captured_index(tensor)
        if index is not None:
            captured_indices[name] = index
    return NormalizerReading(
        decay=normalizer.decay,
        baseline=vars(normalizer).get(_BASELINE_ATTRIBUTE, {}),
        current=_as_arrays(tensors),
        memory_id=(os.getpid(), *addresses),
        captured_indices=captured_indices,
    )


def write_statistics(env: Any, statistics: Statistics) -> None:
    """Give the env's normalizers these statistics, which also become their baselines."""
    frozen = statistics.get("frozen", False)
    for normalizer, state in zip(normalizers(env), statistics["normalizers"], strict=False):
        _write_normalizer(normalizer, state, frozen)


def _write_normalizer(normalizer: VecNormV2, state: NormalizerState, frozen: bool) -> None:
    import torch

    new_tensors = {name: torch.tensor(np.array(array)) for name, array in state.items()}
    old_tensors = _tensors_of(normalizer)
    if old_tensors and not frozen:
        for name, tensor in old_tensors.items():
            tensor.copy_(new_tensors[name])
    elif new_tensors:
        # It has no tensors yet, or is to be frozen and so must not write to those that it may share with other copies.
        with warnings.catch_warnings(action="ignore"):
            normalizer.set_extra_state(new_tensors)
        normalizer.initialized.fill_(True)
    _set_baseline(normalizer, copy.deepcopy(state))
    if frozen:
        normalizer.freeze()


def _set_baseline(normalizer: VecNormV2, state: NormalizerState) -> None:
    vars(normalizer)[_BASELINE_ATTRIBUTE] = state


def _tensors_of(normalizer: VecNormV2) -> Mapping[str, Tensor]:
    """Return the very tensors that it updates."""
    with warnings.catch_warnings(action="ignore"):  # It warns if it has none yet.
        tensors: Mapping[str, Tensor] = normalizer.get_extra_state()
    return tensors


def _as_arrays(tensors: Mapping[str, Tensor]) -> NormalizerState:
    return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}


def _state_of(normalizer: VecNormV2) -> NormalizerState:
    return _as_arrays(_tensors_of(normalizer))


# In the caller


def fits_reading(statistics: Statistics, reading: Sequence[NormalizerReading]) -> bool:
    """Whether these statistics are for as many normalizers as the env has that gave this reading."""
    return len(statistics["normalizers"]) == len(reading)


def merge_statistics(
    readings: Sequence[Sequence[NormalizerReading]], captured: Sequence[Tensor] = (), latest: Statistics | None = None
) -> Statistics:
    """Return the statistics that one env would hold, had it seen all that each env has seen since its baseline.

    Args:
        readings: What `read_statistics` returned for each env.
        captured: The caller's tensors that the envs' function has captured. If the statistics live in some of them, as
            those of a TorchRL `EnvCreator` do, the result is also written there.
        latest: The result of the last merge, if some of these envs may not have been given it.
    """
    merged_states = []
    for position, copies in enumerate(zip(*readings, strict=False)):
        first_copy = copies[0]
        baseline = first_copy.baseline if latest is None else latest["normalizers"][position]
        state = _merge_copies(copies, baseline)
        _write_to_captured(state, first_copy.captured_indices, captured)
        merged_states.append(state)
    return {"normalizers": merged_states}


def _write_to_captured(state: NormalizerState, indices: Mapping[str, int], captured: Sequence[Tensor]) -> None:
    for name, index in indices.items():
        if index < len(captured):
            captured[index].copy_(sys.modules["torch"].as_tensor(state[name]))


def _merge_copies(copies: Sequence[NormalizerReading], baseline: NormalizerState) -> NormalizerState:
    """Merge the copies of one normalizer. Those that share their tensors count once."""
    by_memory = {reading.memory_id: reading for reading in copies if reading.current}
    distinct = list(by_memory.values())
    if not distinct:
        return {}

    merged = {}
    for name, example in distinct[0].current.items():
        if name == _count_name(name):
            new_count = sum(_new_count(reading, name) for reading in distinct)
            merged[name] = np.asarray(_count_in(baseline, name) + new_count, example.dtype)
        else:
            merged[name] = np.asarray(_merge_average(distinct, baseline, name), example.dtype)
    return merged


def _merge_average(copies: Sequence[NormalizerReading], baseline: NormalizerState, name: str) -> NDArray[Any]:
    """Merge one running average, which is a mean or a mean square.

    After some updates, such an average is `weight * baseline + (1 - weight) * new_mean`, where the weight follows from
    the counts. This solves that for each copy's `new_mean`, pools those, and applies the formula once to the pool.
    """
    decay = copies[0].decay
    example = copies[0].current[name]

    new_sum = np.zeros(example.shape)
    new_count = 0
    for reading in copies:
        count = _new_count(reading, name)
        if count == 0:
            continue
        weight = _baseline_weight(decay, _count_in(reading.baseline, name), count)
        from_baseline = weight * np.asarray(reading.baseline.get(name, 0), np.float64)
        from_new_data = reading.current[name].astype(np.float64) - from_baseline
        new_sum += count * from_new_data / (1 - weight)
        new_count += count

    old_average = baseline.get(name, np.zeros_like(example))
    if new_count == 0:
        return old_average
    weight = _baseline_weight(decay, _count_in(baseline, name), new_count)
    return weight * old_average + (1 - weight) * new_sum / new_count


def _baseline_weight(decay: float, old_count: int, new_count: int) -> float:
    """Return the share that its old value has in a running average, after `new_count` more updates."""
    if decay == 1:  # Nothing decays, so every update has the same share.
        return old_count / (old_count + new_count)
    return float(decay**new_count)


def _new_count(reading: NormalizerReading, name: str) -> int:
    """Return the number of updates that this copy has made to a statistic since its baseline."""
    return max(0, _count_in(reading.current, name) - _count_in(reading.baseline, name))


def _count_in(state: NormalizerState, name: str) -> int:
    """Return the number of updates that a statistic has had."""
    return int(state.get(_count_name(name), 0))


def _count_name(name: str) -> str:
    return re.sub("^(loc|var)", "count", name)
