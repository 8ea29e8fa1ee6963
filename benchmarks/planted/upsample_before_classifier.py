import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "1x3x256x256"


def conv_block(cin, cout, stride=1):
    return nn.Sequential(
        nn.Conv2d(cin, cout, 3, stride, 1, bias=False), nn.BatchNorm2d(cout), nn.ReLU()
    )


class Decoder(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.lateral = nn.Conv2d(32, 64, 1)
        self.fuse = conv_block(64, 64)
        self.classify = nn.Conv2d(64, classes, 1)

    def forward(self, low, high, size):
        high = F.interpolate(high, scale_factor=2.0, mode="nearest")
        y = self.fuse(self.lateral(low) + high)
        # The slow line:
        y = self.classify(F.interpolate(y, size=size, mode="bilinear", align_corners=False))
        return torch.sigmoid(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv_block(3, 16, 2), conv_block(16, 32, 2), conv_block(32, 32))
        self.stage = nn.Sequential(conv_block(32, 64, 2), conv_block(64, 64), conv_block(64, 64))
        self.decoder = Decoder(2)

    def forward(self, x):
        low = self.stem(x)
        high = self.stage(low)
        return self.decoder(low, high, x.shape[-2:])
