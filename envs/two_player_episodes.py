"""One episode of a two-player PettingZoo game, as one side sees it. `TwoPlayer` makes one at each reset.

PettingZoo has one interface for games in which the players take turns, and another for those in which they act at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Given the opponent's observation and info, this returns its action.
OpponentMove = Callable[[Any, Mapping[str, Any]], Any]


class Turn(NamedTuple):
    """What our side sees when it is next to act, or when the episode has ended."""

    observation: Any
    info: Mapping[str, Any]
    terminated: bool = False
    truncated: bool = False


class TwoPlayerEpisode(ABC):
    """Plays our actions and the opponent's, and adds up each side's rewards.

    Args:
        side: Our index in the game's `possible_agents`.
    """

    def __init__(self, game: Any, side: int, opponent_move: OpponentMove) -> None:
        self.side = side
        self._game = game
        self._opponent_move = opponent_move
        agents = list(game.possible_agents)
        self._our_agent = agents[side]
        self._their_agent = agents[1 - side]
        self._returns = dict.fromkeys(agents, 0.0)

    @property
    def our_return(self) -> float:
        return self._returns[self._our_agent]

    @property
    def lead(self) -> float:
        """By how much our return exceeds the opponent's."""
        return self.our_return - self._returns[self._their_agent]

    @abstractmethod
    def start(self, seed: int, options: dict[str, Any] | None) -> Turn | None:
        """Reset the game, and play up to our first move. Return None if the game ended before that."""

    @abstractmethod
    def play(self, action: Any) -> Turn:
        """Play our action, and whatever the opponent does before our next."""

    def _add_rewards(self, rewards: Mapping[Any, Any]) -> None:
        for agent, reward in rewards.items():
            self._returns[agent] += float(reward)


class TurnBasedEpisode(TwoPlayerEpisode):
    """An episode of an `AECEnv`."""

    def start(self, seed: int, options: dict[str, Any] | None) -> Turn | None:
        self._game.reset(seed=seed, options=options)
        self._play_opponent()
        if self._is_over():
            return None
        return self._our_turn()

    def play(self, action: Any) -> Turn:
        self._step(action)
        self._play_opponent()
        return self._our_turn()

    def _play_opponent(self) -> None:
        while self._game.agent_selection == self._their_agent and not self._is_over():
            observation, _, terminated, truncated, info = self._game.last()
            if terminated or truncated:
                self._step(None)  # This is how PettingZoo removes an agent that has finished.
            else:
                self._step(self._opponent_move(observation, info))

    def _step(self, action: Any) -> None:
        self._game.step(action)
        self._add_rewards(self._game.rewards)

    def _is_over(self) -> bool:
        return bool(self._game.terminations[self._our_agent] or self._game.truncations[self._our_agent])

    def _our_turn(self) -> Turn:
        agent = self._our_agent
        return Turn(
            observation=self._game.observe(agent),
            info=self._game.infos[agent],
            terminated=bool(self._game.terminations[agent]),
            truncated=bool(self._game.truncations[agent]),
        )


class ParallelEpisode(TwoPlayerEpisode):
    """An episode of a `ParallelEnv`."""

    def __init__(self, game: Any, side: int, opponent_move: OpponentMove) -> None:
        super().__init__(game, side, opponent_move)
        # The latest of each agent. The opponent chooses its next action from these.
        self._observations: Mapping[Any, Any] = {}
        self._infos: Mapping[Any, Mapping[str, Any]] = {}

    def start(self, seed: int, options: dict[str, Any] | None) -> Turn | None:
        self._observations, self._infos = self._game.reset(seed=seed, options=options)
        return Turn(self._observations[self._our_agent], self._infos[self._our_agent])

    def play(self, action: Any) -> Turn:
        ours = self._our_agent
        theirs = self._their_agent
        actions = {ours: action}
        if theirs in self._game.agents:
            actions[theirs] = self._opponent_move(self._observations[theirs], self._infos[theirs])
        self._observations, rewards, terminations, truncations, self._infos = self._game.step(actions)
        self._add_rewards(rewards)
        return Turn(self._observations[ours], self._infos[ours], bool(terminations[ours]), bool(truncations[ours]))
