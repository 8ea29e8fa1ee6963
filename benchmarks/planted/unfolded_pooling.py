import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "1x3x448x448"


def separable(cin, cout, stride):
    return nn.Sequential(
        nn.Conv2d(cin, cin, 3, stride, 1, groups=cin),
        nn.ReLU(),
        nn.Conv2d(cin, cout, 1),
        nn.ReLU(),
    )


class Preprocess(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))

    def forward(self, x):
        x = (x - self.mean) / self.std
        return F.avg_pool2d(x, 2)


class Context(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.project = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        b, c, h, w = x.shape
        # The slow line:
        local = F.unfold(x, 3, padding=1).view(b, c, 9, h, w).mean(2)
        return x + F.relu(self.project(local - x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.preprocess = Preprocess()
        self.stem = nn.Conv2d(3, 32, 3, 2, 1)
        widths = [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]
        self.stages = nn.Sequential(*[separable(a, b, s) for a, b, s in widths])
        self.context = Context(256)
        self.head = nn.Linear(256, 50)

    def forward(self, x):
        x = F.relu(self.stem(self.preprocess(x)))
        return self.head(self.context(self.stages(x)).mean((2, 3)))
