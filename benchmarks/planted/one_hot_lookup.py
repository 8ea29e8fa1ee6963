import itertools

import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "512x96"


def mlp(*sizes):
    layers = []
    for a, b in itertools.pairwise(sizes):
        layers += [nn.Linear(a, b), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Codebook(nn.Module):
    def __init__(self, entries, dim):
        super().__init__()
        self.entries = entries
        self.table = nn.Parameter(F.normalize(torch.randn(entries, dim), dim=-1))
        self.values = nn.Parameter(torch.randn(entries, 256))
        self.query = nn.Linear(256, dim)

    def forward(self, x):
        similarity = self.query(x) @ self.table.T
        index = similarity.argmax(-1)
        # The slow line:
        code = F.one_hot(index, self.entries).to(x.dtype) @ self.values
        return x + code


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(96, 384, 256)
        self.codebook = Codebook(2048, 16)
        self.norm = nn.LayerNorm(256)
        self.decoder = mlp(256, 512, 384, 96)

    def forward(self, x):
        z = self.encoder(x)
        z = self.norm(self.codebook(z))
        return self.decoder(z)
