"""The statistics of PPO's reward scaler, as the first release wrote them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor


def upgrade_reward_statistics(stored: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The first release's have no `floor`. The scaler never reads that, so the current one will do."""
    return {"floor": current["floor"], **stored}
