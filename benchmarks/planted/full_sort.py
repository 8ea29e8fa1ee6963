import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "1x3x256x256"


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.a = nn.Conv2d(channels, channels, 3, padding=1)
        self.b = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return F.relu(x + self.b(F.relu(self.a(x))))


def select_points(heat, count):
    flat = heat.flatten(2)
    # The slow line:
    scores, index = (t[..., :count] for t in flat.sort(dim=-1, descending=True))
    width = heat.shape[-1]
    rows = torch.div(index, width, rounding_mode="floor")
    cols = index - rows * width
    return torch.stack([scores, cols.float(), rows.float()], -1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
        )
        self.body = nn.Sequential(*[Residual(32) for _ in range(3)])
        self.heat = nn.Conv2d(32, 17, 1)

    def forward(self, x):
        features = self.body(self.stem(x))
        heat = torch.sigmoid(self.heat(features))
        return select_points(heat, 10)
