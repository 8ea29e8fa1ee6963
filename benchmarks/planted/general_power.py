import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "1x32000"


def standardize(x):
    centered = x - x.mean(-1, keepdim=True)
    return centered * torch.rsqrt((centered * centered).mean(-1, keepdim=True) + 1e-5)


class Unit(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.mix = nn.Conv1d(channels, channels, 1)
        self.alpha = nn.Parameter(torch.full((1, channels, 1), 0.2))

    def forward(self, x):
        y = F.leaky_relu(self.conv(x), 0.1)
        # The slow line:
        energy = (y.abs() + 1e-3) ** 1.5
        y = y / (1.0 + self.alpha * energy)
        return x + self.mix(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(1, 48, 16, stride=8, padding=4)
        self.units = nn.Sequential(*[Unit(48, d) for d in (1, 2, 4, 8)])
        self.back = nn.Conv1d(48, 8, 1)

    def forward(self, x):
        y = self.front(standardize(x).unsqueeze(1))
        y = self.back(self.units(y))
        return torch.tanh(y.transpose(1, 2).flatten(1))
