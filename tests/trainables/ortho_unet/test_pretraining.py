import pytest
import torch

from trainables.contract import Context
from trainables.contrastive.networks import Networks
from trainables.errors import InputError
from trainables.ortho_unet import OrthoUNet
from trainables.runtime.device import CPU
from trainables.runtime.runner import create_model


def build_pretrained_net(weights, hearts):
    context = Context(hearts.train, CPU, 1, 0, pretrained={"init": weights})
    return create_model(OrthoUNet, OrthoUNet.Config(width=2, init="encoder"), context).net


@torch.no_grad()
def test_first_eight_layers_match_pretrained_encoder(hearts):
    nets, x = Networks(1, 2, "max", 4), torch.randn(3, 1, 32, 32)
    for layer in nets.f.layers:
        layer.norm.weight.uniform_(0.5, 2)
        layer.norm.bias.uniform_(0, 1)
    nets.f(x)  # moves BatchNorm's running statistics
    net = build_pretrained_net({"nets": nets.state_dict()}, hearts).eval()
    expected = nets.f.eval().compute_stages(x)[-1]
    for index in range(8):
        x = net.norms[index](torch.conv2d(x, net.compute_kernels()[index], padding=1)).relu()
        x = torch.max_pool2d(x, 2) if index % 2 else x
    torch.testing.assert_close(x, expected)


def test_incompatible_pretrained_weights_are_rejected(hearts):
    with pytest.raises(InputError, match="sweep of the contrastive method"):
        build_pretrained_net({"net": {}}, hearts)
    with pytest.raises(InputError, match="init has width 2 and 3 channels"):
        build_pretrained_net({"nets": Networks(3, 2, "max", 4).state_dict()}, hearts)
