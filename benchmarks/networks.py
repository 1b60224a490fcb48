"""Image classifiers, named so that timm's checkpoints load without timm or torchvision."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

Activation = Callable[[], nn.Module]


class BasicBlock(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(cin, cout, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(cout)
        self.conv2 = nn.Conv2d(cout, cout, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(cout)
        shortcut = [nn.Conv2d(cin, cout, 1, stride, bias=False), nn.BatchNorm2d(cout)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(cin, cout, cout // cin), BasicBlock(cout, cout, 1))
            for cin, cout in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class SqueezeExcite(nn.Module):
    def __init__(self, wide: int, narrow: int, act: Activation, gate: Activation) -> None:
        super().__init__()
        self.conv_reduce, self.act = nn.Conv2d(wide, narrow, 1), act()
        self.conv_expand, self.gate = nn.Conv2d(narrow, wide, 1), gate()

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.act(self.conv_reduce(x.mean((2, 3), keepdim=True)))
        return x * self.gate(self.conv_expand(squeezed))


class InvertedResidual(nn.Sequential):
    """A network's first block has no expansion."""

    def __init__(
        self,
        cin: int,
        wide: int,
        cout: int,
        kernel: int,
        stride: int,
        act: Activation,
        se: SqueezeExcite | None = None,
    ) -> None:
        super().__init__()
        self.has_shortcut = cin == cout and stride == 1
        convs = {"conv_pw": nn.Conv2d(cin, wide, 1, bias=False)} if wide > cin else {}
        convs["conv_dw"] = nn.Conv2d(
            wide, wide, kernel, stride, kernel // 2, groups=wide, bias=False
        )
        convs["conv_pwl" if wide > cin else "conv_pw"] = nn.Conv2d(wide, cout, 1, bias=False)
        for number, (name, conv) in enumerate(convs.items(), 1):
            self.add_module(name, conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
            if number < len(convs):
                self.add_module(f"act{number}", act())
            if name == "conv_dw" and se is not None:
                self.add_module("se", se)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return x + y if self.has_shortcut else y


class MobileNetV2(nn.Module):
    act: Activation = nn.ReLU6
    # Each stage's channels, blocks, kernel and stride.
    stages = (
        (24, 2, 3, 2), (32, 3, 3, 2), (64, 4, 3, 2), (96, 3, 3, 1), (160, 3, 3, 2), (320, 1, 3, 1),
    )  # fmt: skip

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = nn.Conv2d(3, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32)
        self.blocks, cin = nn.Sequential(nn.Sequential(self.block(32, 32, 16, 3, 1))), 16
        for cout, count, kernel, stride in self.stages:
            first = self.block(cin, 6 * cin, cout, kernel, stride)
            rest = (self.block(cout, 6 * cout, cout, kernel, 1) for _ in range(count - 1))
            self.blocks.append(nn.Sequential(first, *rest))
            cin = cout
        self.conv_head, self.bn2 = nn.Conv2d(cin, 1280, 1, bias=False), nn.BatchNorm2d(1280)
        self.act1, self.act2 = self.act(), self.act()
        self.classifier = nn.Linear(1280, 1000)

    def block(self, cin: int, wide: int, cout: int, kernel: int, stride: int) -> nn.Module:
        return InvertedResidual(cin, wide, cout, kernel, stride, self.act)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.act1(self.bn1(self.conv_stem(x))))
        x = self.act2(self.bn2(self.conv_head(x)))
        return self.classifier(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class EfficientNetB0(MobileNetV2):
    act = nn.SiLU
    stages = (
        (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1),
    )  # fmt: skip

    def block(self, cin: int, wide: int, cout: int, kernel: int, stride: int) -> nn.Module:
        se = SqueezeExcite(wide, cin // 4, self.act, nn.Sigmoid)
        return InvertedResidual(cin, wide, cout, kernel, stride, self.act, se)


class MobileNetV3Small(nn.Module):
    # Each block's expanded, squeezed and output channels, its kernel and its stride.
    stages = (
        [(16, 8, 16, 3, 2)],
        [(72, 0, 24, 3, 2), (88, 0, 24, 3, 1)],
        [(96, 24, 40, 5, 2), (240, 64, 40, 5, 1), (240, 64, 40, 5, 1)],
        [(120, 32, 48, 5, 1), (144, 40, 48, 5, 1)],
        [(288, 72, 96, 5, 2), (576, 144, 96, 5, 1), (576, 144, 96, 5, 1)],
    )

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16)
        self.blocks, cin = nn.Sequential(), 16
        for index, stage in enumerate(self.stages):
            blocks, act = nn.Sequential(), nn.ReLU if index < 2 else nn.Hardswish
            for wide, narrow, cout, kernel, stride in stage:
                se = SqueezeExcite(wide, narrow, nn.ReLU, nn.Hardsigmoid) if narrow else None
                blocks.append(InvertedResidual(cin, wide, cout, kernel, stride, act, se))
                cin = cout
            self.blocks.append(blocks)
        last = OrderedDict(conv=nn.Conv2d(cin, 576, 1, bias=False), bn1=nn.BatchNorm2d(576))
        self.blocks.append(nn.Sequential(nn.Sequential(last)))
        self.conv_head, self.classifier = nn.Conv2d(576, 1024, 1), nn.Linear(1024, 1000)

    def forward(self, x: Tensor) -> Tensor:
        act = nn.functional.hardswish
        x = act(self.blocks(act(self.bn1(self.conv_stem(x)))))
        x = act(self.conv_head(nn.functional.adaptive_avg_pool2d(x, 1)))
        return self.classifier(x.flatten(1))
