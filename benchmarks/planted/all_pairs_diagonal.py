import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "1536x80"


class Cross(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.down = nn.Linear(dim, dim // 4, bias=False)
        self.up = nn.Linear(dim // 4, dim)

    def forward(self, base, x):
        return base * self.up(self.down(x)) + x


class Tower(nn.Module):
    def __init__(self, features, dim):
        super().__init__()
        self.embed = nn.Linear(features, dim)
        self.cross = nn.ModuleList(Cross(dim) for _ in range(2))
        self.out = nn.Linear(dim, dim)

    def forward(self, x):
        base = x = F.relu(self.embed(x))
        for layer in self.cross:
            x = layer(base, x)
        return F.normalize(self.out(x), dim=-1)


def affinity(users, items, temperature):
    # The slow line:
    score = torch.diagonal(users @ items.T)
    return torch.sigmoid(score / temperature)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = Tower(48, 192)
        self.item = Tower(32, 192)

    def forward(self, x):
        users = self.user(x[:, :48])
        items = self.item(x[:, 48:])
        return affinity(users, items, 0.1)
