import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "4x48x40"


class Projection(nn.Module):
    def __init__(self, dim, rank):
        super().__init__()
        self.base = nn.Linear(dim, dim)
        self.gate = nn.Linear(dim, rank)
        self.left = nn.Parameter(torch.randn(dim, rank) * 0.05)
        self.right = nn.Parameter(torch.randn(rank, dim) * 0.05)

    def forward(self, x, context):
        weights = torch.sigmoid(self.gate(context))
        left = self.left * weights.unsqueeze(1)
        # The slow line:
        update = x @ (left @ self.right)
        return self.base(x) + update


class Layer(nn.Module):
    def __init__(self, dim, tokens):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.mix = nn.Linear(tokens, tokens)
        self.project = Projection(dim, 16)

    def forward(self, x, context):
        x = x + self.mix(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + F.gelu(self.project(self.norm2(x), context))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(40, 512)
        self.layers = nn.ModuleList(Layer(512, 48) for _ in range(4))
        self.head = nn.Linear(512, 12)

    def forward(self, x):
        x = self.embed(x)
        context = x.mean(1)
        for layer in self.layers:
            x = layer(x, context)
        return self.head(x.mean(1))
