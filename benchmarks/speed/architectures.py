"""Networks that neither torchvision nor timm has, with seeded weights."""

import torch
from torch import nn

from benchmarks.speed.networks import keep_variance


class Crnn(nn.Module):
    """A text recogniser (Shi et al., 2015): five convolutions, and two bidirectional LSTM layers of 256."""

    def __init__(self):
        super().__init__()
        layers, channels = [], 3
        for width, pool in ((64, (2, 2)), (128, (2, 2)), (256, (2, 1)), (256, (2, 1)), (512, (2, 1))):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)]
            channels = width
        self.features = keep_variance(nn.Sequential(*layers))
        self.lstm, self.head = nn.LSTM(channels, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, x):
        return self.head(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0]).transpose(0, 1)


def _normalized_convolution(channels, width):
    return [nn.GroupNorm(32, channels, eps=1e-6), nn.SiLU(), nn.Conv2d(channels, width, 3, padding=1)]


class _DecoderBlock(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.branch = nn.Sequential(
            *_normalized_convolution(channels, width), *_normalized_convolution(width, width)
        )
        self.skip = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)

    def forward(self, x):
        return self.skip(x) + self.branch(x)


def image_decoder():
    """The decoder of a latent diffusion model (Rombach et al., 2022), without its one attention layer."""
    layers, channels = (
        [nn.Conv2d(4, 512, 3, padding=1), _DecoderBlock(512, 512), _DecoderBlock(512, 512)],
        512,
    )
    for level, width in enumerate((512, 512, 256, 128)):
        layers += [_DecoderBlock(channels, width), _DecoderBlock(width, width), _DecoderBlock(width, width)]
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)] * (level < 3)
        channels = width
    return nn.Sequential(*layers, *_normalized_convolution(channels, 3))


def _stage(channels, width, stride=1):
    def layer(channels, stride):
        convolution = nn.Conv3d(channels, width, 3, stride, 1)
        return [convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(0.01)]

    return nn.Sequential(*layer(channels, stride), *layer(width, 1))


class UNet3d(nn.Module):
    """A 3-D U-Net like nnU-Net (Isensee et al., 2021), with InstanceNorm and 32 to 256 channels."""

    def __init__(self):
        super().__init__()
        widths = (32, 64, 128)
        self.down = nn.ModuleList([_stage(1, 32), *(_stage(width, 2 * width, 2) for width in widths)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[::-1])
        self.merge = nn.ModuleList(_stage(2 * width, width) for width in widths[::-1])
        self.head = nn.Conv3d(32, 4, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)
