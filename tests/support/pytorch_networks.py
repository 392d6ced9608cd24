"""Small PyTorch models with the architectures of large ones."""

import torch
import torch.nn.functional as F
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = None
        if stride != 1 or inputs != 4 * width:
            conv = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
            self.downsample = nn.Sequential(conv, nn.BatchNorm2d(4 * width))

    def forward(self, x):
        y = F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))
        return F.relu(
            self.bn3(self.conv3(y)) + (x if self.downsample is None else self.downsample(x))
        )


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.layer1 = nn.Sequential(Bottleneck(4, 2, 1), Bottleneck(8, 2, 1), Bottleneck(8, 2, 1))
        self.layer2 = nn.Sequential(Bottleneck(8, 3, 2), Bottleneck(12, 3, 1))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(12, 5)
        )

    def forward(self, x):
        return self.head(self.layer2(self.layer1(self.stem(x))))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, mask):
        batch, length, _ = x.shape
        projections = self.query, self.key, self.value
        q, k, v = (layer(x).view(batch, length, 2, 4).transpose(1, 2) for layer in projections)
        weights = (q @ k.transpose(2, 3) / 2 + mask).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(batch, length, 8))


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(8), SelfAttention(), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x, mask):
        x = x + self.attention(self.norm1(x), mask)
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    """Its head is tied to its embedding, and it has state that no output needs."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"embedding": nn.Embedding(20, 8), "pooler": nn.Linear(8, 8)})
        self.position = nn.Parameter(torch.zeros(1, 16, 8))
        self.register_buffer("steps", torch.tensor(3))
        self.register_buffer("waves", torch.linspace(0, 1, 16)[:, None], persistent=False)
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(3))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.parts.embedding.weight

    def forward(self, ids):
        length = ids.shape[1]
        x = self.parts.embedding(ids) + self.position[:, :length] + self.waves[:length]
        mask = (ids == 0)[:, None, None].float() * -1e4
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        for conv in self.convs:
            x = x + torch.tanh(conv(x))
        return x * self.scale[:, None, None]


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.head = Tower(), nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return self.head(self.tower(x) - self.tower(x.flip(3)))


class Stock(nn.Module):
    """PyTorch's own larger layers, whose weights the exporter slices and reorders."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 3, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(self.encoder(x))[0])[0]


def chain():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, affine=False), nn.LeakyReLU(0.2), nn.Identity()
    return nn.Sequential(
        *layers, nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.PReLU(4))
    )


def seeded(net, seed=0):
    """With every weight different, so that none can stand in for another."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in net.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator) / 3
            tensor.copy_(values.abs() + 0.5 if name.endswith("var") else values)
    return net.eval()
