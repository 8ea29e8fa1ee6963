import torch.nn.functional as F
from torch import nn

SHAPE = "1x128x64"


def split_heads(x, heads):
    b, t, d = x.shape
    return x.view(b, t, heads, d // heads).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.up = nn.Linear(dim, 4 * dim)
        self.down = nn.Linear(4 * dim, dim)

    def attend(self, x):
        q, k, v = (split_heads(t, self.heads) for t in self.qkv(x).chunk(3, -1))
        q = q * q.shape[-1] ** -0.5
        # The slow line:
        scores = (q.unsqueeze(3) * k.unsqueeze(2)).sum(-1)
        y = scores.softmax(-1) @ v
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attend(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(64, 192)
        self.blocks = nn.Sequential(*[Block(192, 6) for _ in range(3)])
        self.head = nn.Linear(192, 10)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)).mean(1))
