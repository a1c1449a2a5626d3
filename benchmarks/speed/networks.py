"""PyTorch networks with seeded weights, whose activations have the sizes that training would give them."""

import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList


def random_images(count, shape, seed):
    """Values from 0 to 1 with structure at several scales, since white noise makes all samples look alike."""
    random = torch.Generator().manual_seed(seed)
    channels, *size = shape
    result, mode = torch.zeros(count, *shape), ("linear", "bilinear", "trilinear")[len(size) - 1]
    for cells, share in ((2, 0.4), (8, 0.3), (32, 0.2), (128, 0.1)):
        coarse = torch.rand(count, channels, *[cells] * len(size), generator=random)
        result += share * nn.functional.interpolate(coarse, size, mode=mode)
    return result


def settle(network):
    """Gives each batch norm the statistics of its input, and makes residual branches small, as trained."""
    for name, module in network.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.bias, 0.0, 1.0)
            nn.init.uniform_(module.weight, 0.7, 1.3)
            if name.endswith("bn3"):
                module.weight *= 0.25
                module.bias *= 0.1
    network.train()(random_images(8, (3, 128, 128), seed=0))
    return network.eval()


def keep_variance(network):
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
    return network


def resnet50():
    return settle(torchvision.models.resnet50())


def from_torchvision(name):
    return settle(torchvision.models.get_model(name))


def from_timm(name):
    import timm

    return settle(timm.create_model(name))


def convnext_tiny():
    """Its branches start with a scale of 1e-6, under which no error in them would show."""
    network = torchvision.models.convnext_tiny()
    for name, parameter in network.named_parameters():
        if name.endswith("layer_scale"):
            nn.init.uniform_(parameter, 0.1, 0.5)
    return network.eval()


def vit_b_16():
    network = torchvision.models.vit_b_16()
    nn.init.normal_(network.heads.head.weight, std=0.02)
    return network.eval()


def espcn_x2():
    layers = [nn.Conv2d(1, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 32, 3, padding=1), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Conv2d(32, 4, 3, padding=1), nn.PixelShuffle(2))
    keep_variance(network)
    return network.eval()


class FromBytes(nn.Module):
    """Takes images as a decoder gives them: uint8, channels last."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x.permute(0, 3, 1, 2).float() * (1 / 255))


class RetinaNetHeads(nn.Module):
    """RetinaNet ResNet-50 FPN, up to the class logits and box deltas of every anchor."""

    def __init__(self):
        super().__init__()
        self.detector = detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None)
        settle(self.detector.backbone)
        keep_variance(self.detector.head)
        self.detector.head.classification_head.cls_logits.weight *= 0.3
        self.detector.head.regression_head.bbox_reg.weight *= 0.1
        self.eval()

    def forward(self, x):
        heads = self.detector.head(list(self.detector.backbone(x).values()))
        return heads["cls_logits"], heads["bbox_regression"]

    def anchors(self, height, width):
        """[1, anchors, 4] as centre x, centre y, width and height."""
        maps = [torch.empty(1, 1, -(-height // 2**level), -(-width // 2**level)) for level in range(3, 8)]
        images = ImageList(torch.empty(1, 3, height, width), [(height, width)])
        (corners,) = self.detector.anchor_generator(images, maps)
        return torchvision.ops.box_convert(corners, "xyxy", "cxcywh")[None]


class MaskRcnn(nn.Module):
    """torchvision's Mask R-CNN, giving each image's boxes, labels, scores and 28×28 masks."""

    def __init__(self):
        super().__init__()
        self.detector = detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
        settle(self.detector.backbone)
        rpn, heads = self.detector.rpn.head, self.detector.roi_heads
        keep_variance(rpn)
        keep_variance(heads)
        rpn.bbox_pred.weight *= 0.05
        heads.box_predictor.bbox_pred.weight *= 0.2
        self.eval()

    def forward(self, x):
        images = ImageList(x, [tuple(map(int, x.shape[2:]))] * int(x.shape[0]))
        features = self.detector.backbone(x)
        proposals, _ = self.detector.rpn(images, features)
        found, _ = self.detector.roi_heads(features, proposals, images.image_sizes)
        return tuple(each[key] for each in found for key in ("boxes", "labels", "scores", "masks"))
