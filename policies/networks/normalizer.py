"""A running mean and variance. Encoders standardise observations with them, and PPO scales rewards."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ...common.weights import upgrade_on_loading

# A standardised value is clipped at this many standard deviations.
CLIP = 10.0
# With fewer rows than this, no row can be told to be an outlier.
_MIN_ROWS_FOR_OUTLIERS = 8


class Normalizer(nn.Module):
    """Standardises vectors by statistics that change only in `update`, and never while a policy acts.

    A negative `count` marks a stored policy that was trained without this normaliser, which is then never updated.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor
    floor: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        # This is added to the variance. It lies below the variance of any real quantity, in any unit.
        self.register_buffer("floor", torch.tensor(1e-30))
        self.register_load_state_dict_pre_hook(upgrade_on_loading)  # type: ignore[no-untyped-call]

    def forward(self, values: Tensor) -> Tensor:
        standardized = (values - self.mean) * self.inverse_std()
        return standardized.clamp(-CLIP, CLIP)

    def inverse_std(self) -> Tensor:
        return torch.rsqrt(self.variance + self.floor)

    def output_zeros_until_updated(self) -> None:
        """Do so if there are no statistics yet. Any other guess at them would depend on the values' units."""
        if self.count == 0:
            self.variance.fill_(math.inf)

    @torch.no_grad()
    def update(self, values: Tensor, robust: bool = True) -> None:
        """Add the values to the statistics. If `robust`, outliers are clipped first."""
        old_count = int(self.count)
        if old_count < 0:
            return

        rows = values.reshape(-1, len(self.mean)).to(self.mean.device, torch.float64)
        old_variance = self.variance.double() if old_count > 0 else torch.zeros_like(rows[0])
        if robust:
            rows = _clip_outliers(rows, old_variance.sqrt())

        batch_variance, batch_mean = torch.var_mean(rows, 0, correction=0)
        batch_share = len(rows) / (old_count + len(rows))
        shift = batch_mean - self.mean
        variance = (1 - batch_share) * (old_variance + batch_share * shift**2) + batch_share * batch_variance

        # Write in place, since TorchRL's losses hold these very tensors.
        self.variance.copy_(variance.clamp(max=torch.finfo(torch.float32).max))
        self.mean.copy_(self.mean + batch_share * shift)
        self.count.add_(len(rows))


def _clip_outliers(rows: Tensor, old_std: Tensor) -> Tensor:
    """Clip each column at ten times its usual range, which is the one that holds 98% of the rows.

    A single value beyond that would make the variance so large that all others were standardised to 0 for good.
    """
    if len(rows) < _MIN_ROWS_FOR_OUTLIERS:
        return rows
    columns = rows.T.contiguous()
    tail_length = 2 + len(rows) // 100
    low = columns.topk(tail_length, largest=False).values[:, -1]
    high = columns.topk(tail_length, largest=True).values[:, -1]

    margin = CLIP * torch.maximum(high - low, old_std)
    # A column that has been constant so far has no range to judge by.
    margin[margin == 0] = math.inf
    return rows.clamp(low - margin, high + margin)
