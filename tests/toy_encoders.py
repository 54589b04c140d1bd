"""Encoders as users write them. No TorchRL here: workers import this module."""

import torch
from gymnasium import spaces
from torch import nn


class Small(nn.Sequential):
    def __init__(self, space, width=8, activation=nn.Tanh):
        super().__init__(nn.Flatten(), nn.Linear(spaces.flatdim(space), width), activation())


class Noisy(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.5))


class HalfFrozen(nn.Sequential):
    def __init__(self, space):
        frozen = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
        super().__init__(frozen, nn.Linear(8, 8))


class Pixels(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(space.shape[-1], 2, 3), nn.ReLU(), nn.Flatten())

    def forward(self, images):
        assert images.dtype is torch.uint8
        return self.layers(images.permute(0, 3, 1, 2) / 255)


class Words(nn.Embedding):
    def __init__(self, space):
        super().__init__(space.n, 4)
