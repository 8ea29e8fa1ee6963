"""A small image classifier for the guides. One of its lines is slow, and `fixed` replaces it."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(before, after, stride):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, padding=1), nn.ReLU())


class Sharpen(nn.Module):
    """Subtracts from each value the mean of its 3×3 neighborhood."""

    def forward(self, x):
        b, c, h, w = x.shape
        mean = F.unfold(x, 3, padding=1).view(b, c, 9, h, w).mean(2)
        return x - mean


class FastSharpen(nn.Module):
    def forward(self, x):
        return x - F.avg_pool2d(x, 3, stride=1, padding=1)


class Net(nn.Module):
    def __init__(self, sharpen=Sharpen):
        super().__init__()
        # The same weights every time, so that two versions can be compared.
        torch.manual_seed(0)
        self.stem = conv(3, 32, 2)
        self.sharpen = sharpen()
        self.body = nn.Sequential(conv(32, 64, 2), conv(64, 128, 2), conv(128, 128, 1))
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.body(self.sharpen(self.stem(x))).mean((2, 3)))


def fixed():
    return Net(FastSharpen)
