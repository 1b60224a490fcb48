"""`EmbeddingBag` with offsets, whose bags have any lengths."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from support import sqnr_db
from support.torch_models import nn, torch

LENGTHS = [2, 0, 3], [0, 0, 4, 1, 0], [1], [0, 0], [1, 1, 1]


class Bags(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bag = nn.EmbeddingBag(6, 8, **options)

    def forward(self, ids, offsets, weights=None):
        return self.bag(ids, offsets, weights)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(6, 8)
        self.top = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, dense, ids, offsets):
        return self.top(torch.cat([dense, self.bag(ids, offsets)], 1))


def bags(lengths, last=False, weighted=False, dtype=torch.int64):
    offsets, count = torch.tensor([0, *lengths]).cumsum(0), sum(lengths)
    feed = {"ids": torch.randint(6, (count,)), "offsets": offsets if last else offsets[:-1]}
    feed = {name: value.to(dtype) for name, value in feed.items()}
    return feed | ({"weights": torch.randn(count)} if weighted else {})


@pytest.mark.parametrize(
    ("mode", "last", "padding", "dtype"),
    [("sum", True, 2, torch.int32), ("mean", False, 0, torch.int64), ("max", True, 2, torch.int64)],
)
def test_bags_of_any_lengths_run_on_kernels(mode, last, padding, dtype):
    net = Bags(mode=mode, include_last_offset=last, padding_idx=padding)
    feeds = [bags(lengths, last, mode == "sum", dtype) for lengths in LENGTHS]
    model = relayq.build(*from_pytorch(net, feeds[0]), threads=1)
    assert "interpreter" not in str(model.profile(feeds[0]))
    for feed in feeds:
        np.testing.assert_allclose(model.run(feed)["output"], net(**feed).detach(), atol=1e-6)


def test_a_recommender_quantizes_on_ragged_batches():
    net, lengths = Ranker(), [[1] * 8, *(torch.randint(6, (n,)).tolist() for n in range(8, 20))]
    *feeds, unseen = ({"dense": torch.rand(len(each), 4), **bags(each)} for each in lengths)
    qmod = relayq.quantize(*from_pytorch(net, feeds[0]), feeds)
    assert [layer.precision for layer in relayq.layers(qmod)].count("int8") >= 2
    got = relayq.build(qmod, target="reference").run(unseen)["output"]
    assert sqnr_db(net(**unseen).detach().numpy(), got) > 25
