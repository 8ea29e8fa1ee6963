import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "1x3x192x192"


class Encoder(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.ffn = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x):
        b, t, d = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-1, -2) * (d // self.heads) ** -0.5).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(b, t, d))
        return x + self.ffn(self.norm2(x))


class Patches(nn.Module):
    def __init__(self, dim, size):
        super().__init__()
        self.size = size
        self.stem = nn.Conv2d(3, 16, 3, 2, 1)
        self.project = nn.Conv2d(16, dim, 3, padding=1)
        self.position = nn.Parameter(torch.randn(1, 144, dim) * 0.02)

    def forward(self, x):
        x = F.relu(self.stem(x))
        # The slow line:
        x = F.conv2d(x, self.project.weight, self.project.bias, padding=1)[
            ..., :: self.size, :: self.size
        ]
        x = x.flatten(2).transpose(1, 2)
        return x + self.position


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = Patches(192, 8)
        self.encoder = nn.Sequential(*[Encoder(192, 3) for _ in range(3)])
        self.norm = nn.LayerNorm(192)
        self.head = nn.Linear(192, 100)

    def forward(self, x):
        x = self.encoder(self.patches(x))
        return self.head(self.norm(x).mean(1))
