import torch
import torch.nn.functional as F
from torch import nn

SHAPE = "4x200x40"


def deltas(x):
    padded = F.pad(x, (0, 0, 1, 1))
    return (padded[:, 2:] - padded[:, :-2]) * 0.5


class Memory(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.value = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x):
        steps = x.shape[1]
        v = torch.tanh(self.value(x))
        # The slow line:
        totals = torch.stack([v[:, : t + 1].sum(1) for t in range(steps)], 1)
        counts = torch.arange(1, steps + 1, dtype=x.dtype).view(1, -1, 1)
        return self.norm(x + self.out(totals / counts))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(80, 256)
        self.memory = Memory(256)
        self.ffn = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
        self.head = nn.Linear(256, 40)

    def forward(self, x):
        x = torch.cat([x, deltas(x)], -1)
        x = self.memory(F.relu(self.embed(x)))
        x = x + self.ffn(x)
        return F.log_softmax(self.head(x), -1)
