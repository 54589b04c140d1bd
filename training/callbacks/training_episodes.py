"""The latest episodes of training, by which a run with `eval.env=training` is judged."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from ...collectors import Episode, Evaluation
from ...common.keys import info_scalar
from ..ranks.ranks import ALONE, Ranks
from ..runs.checkpoints import SavedEpisodes

# An episode's return and length, any number under the evaluation's key, and each group's return.
Scores = list[float]


class TrainingEpisodes:
    """Keeps equally many episodes of each env.

    The latest to end among all envs would favour short ones: where the good episodes all run to one time limit, only
    failures end in between.

    Args:
        max_episodes: The most that `latest` will be asked for.
        key: A final-info key to keep, or "length", or None.
        groups: The names of any groups of agents.
    """

    def __init__(self, num_envs: int, max_episodes: int, key: str | None, groups: Sequence[str]) -> None:
        self._groups = list(groups)
        own_keys = [None, "length", *(f"return_{group}" for group in groups)]
        self._info_keys = [] if key is None or key in own_keys else [key]
        self._by_env: list[deque[Scores]] = [deque(maxlen=math.ceil(max_episodes / num_envs)) for _ in range(num_envs)]

    def add(self, episodes: Sequence[Episode], ranks: Ranks = ALONE) -> None:
        """Rank 0 keeps those of all ranks. Raises `ValueError` if one lacks the key."""
        own_scores = []
        for episode in episodes:
            scores = [float(np.sum(episode.return_)), episode.length]
            scores += [_number_in(episode, key) for key in self._info_keys]
            scores += [episode.group_returns[group] for group in self._groups]
            own_scores.append((episode.env_index, scores))
        for scores_of_rank in ranks.gather(own_scores):
            for env_index, scores in scores_of_rank:
                self._by_env[env_index].append(scores)

    def num_envs_without_any(self) -> int:
        return sum(not episodes for episodes in self._by_env)

    def latest(self, num_episodes: int) -> Evaluation | None:
        """Return at least this many if there are enough, and equally many of each env that has any."""
        counts = [len(episodes) for episodes in self._by_env if episodes]
        if not counts:
            return None
        each = min(math.ceil(num_episodes / len(self._by_env)), *counts)
        table = np.array([scores for episodes in self._by_env for scores in list(episodes)[-each:]])
        returns, lengths, *others = table.T
        infos = [dict(zip(self._info_keys, row[2:], strict=False)) for row in table]
        group_returns = dict(zip(self._groups, others[len(self._info_keys) :], strict=True))
        return Evaluation(returns, lengths, seeds=[], infos=infos, group_returns=group_returns)

    def state_dict(self) -> SavedEpisodes:
        return {"keys": self._info_keys, "envs": [list(episodes) for episodes in self._by_env]}

    def load_state_dict(self, state: SavedEpisodes) -> None:
        """Episodes that were kept under another key are of no use."""
        if state["keys"] == self._info_keys:
            for episodes, saved in zip(self._by_env, state["envs"], strict=False):
                episodes.extend(saved)


def _number_in(episode: Episode, key: str) -> float:
    value = info_scalar(episode.info, key)
    if not isinstance(value, int | float):
        raise ValueError(
            f"the evaluation's key must be in the final info of every episode, but one has no number under {key!r}; "
            f"its keys are {list(episode.info)}"
        )
    return float(value)
