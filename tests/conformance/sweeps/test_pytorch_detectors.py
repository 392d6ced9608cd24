"""torchvision's detectors, with small backbones. Its wheels need a CUDA build of PyTorch."""

import helpers
import numpy as np
import pytest
import torch
from pytorch_code import check, normal
from pytorch_training import net
from torch import nn

torchvision = pytest.importorskip("torchvision")
detection = torchvision.models.detection
KEYS = "boxes", "scores", "labels"


class Pyramid(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 2, 2)
        self.merge = torchvision.ops.FeaturePyramidNetwork([8, 8], 8)

    def forward(self, x):
        return self.merge({"0": (y := self.first(x)), "1": self.second(y.relu())})


def detector(name):
    torch.manual_seed(0)
    anchors = detection.anchor_utils.AnchorGenerator(((16,), (128,)), ((0.5, 1.0),) * 2)
    settings = {"num_classes": 3, "min_size": 128, "max_size": 192}
    if name == "retinanet":
        model = detection.RetinaNet(
            Pyramid(), anchor_generator=anchors, detections_per_img=10, **settings
        )
        for part in model.head.modules():  # as it starts out, the head detects nothing
            if isinstance(part, nn.Conv2d):
                nn.init.kaiming_normal_(part.weight)
                nn.init.zeros_(part.bias)
        return model.eval()
    pool = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=64)
    settings |= {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 10}
    return detection.FasterRCNN(
        Pyramid(), rpn_anchor_generator=anchors, box_roi_pool=pool, **settings
    ).eval()


@pytest.mark.parametrize("name", ["retinanet", "faster_rcnn"])
def test_a_detector(name, tmp_path):
    source, image = detector(name), normal(3, 60, 80).sigmoid()
    ports = {"inputs": ["images.0:3x60x80"], "output_tensors": [f"0.{key}" for key in KEYS]}
    built = helpers.build(source, "torch", tmp_path, verify=True, timeout=600, **ports)
    with torch.no_grad():
        (expected,) = source([image])
    assert len(expected["scores"]) > 1
    for got, key in zip(built.runner()({"images.0": image.numpy()})[0], KEYS, strict=True):
        np.testing.assert_allclose(got, expected[key], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_suppression_by_class_with_any_number_of_boxes(target, tmp_path):
    def forward(self, x):
        x = x[x[:, 4] > 0]
        boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs() + 1], 1)
        return torchvision.ops.batched_nms(boxes, x[:, 4], (2 * x[:, 5]).long(), 0.3)

    feeds = [(normal(40, 6),), (normal(2500, 6),), (-normal(3, 6).abs(),)]
    check(net(forward), "x:Nx6", feeds, tmp_path, target)
