"""The benchmark's models with their data, for tests of whole networks."""

from functools import cached_property

import relayq
from benchmarks import peers, workloads, zoo
from benchmarks.contenders import Contenders, KeptContenders, runner
from benchmarks.scores import worst_sqnr_db
from support import skip_if_unavailable, zoo_model


class Network(Contenders):
    """Imports, quantizes and builds when first asked, and once."""

    def __init__(self, name, samples, whole_outputs=True):
        """Whole outputs include their padding, which the benchmark does not score."""
        with skip_if_unavailable():  # before the model, which takes longer to get
            loaded = workloads.load(name, samples=samples)
        whole = workloads.Workload(loaded.calibration, loaded.evaluation)
        self.workload = whole if whole_outputs else loaded
        super().__init__(zoo_model(name), loaded.calibration)

    @cached_property
    def quantized(self):
        """A reference model takes long, so all tests share one file until the code changes."""
        maker = KeptContenders if self.source.stem in zoo.REFERENCE else Contenders
        return maker(self.source, self.calibration).quantized

    @cached_property
    def float_model(self):
        return relayq.build(*self.imported)

    @cached_property
    def int8_model(self):
        return relayq.build(self.quantized)

    @cached_property
    def expected(self):
        return self.workload.outputs(peers.onnxruntime_runner(self.source, threads=1))

    def sqnr_db(self, model):
        """Of the worst output of a relayq model or a peer, against ONNX Runtime in float."""
        run = runner(model) if hasattr(model, "run") else model
        return worst_sqnr_db(self.expected, self.workload.outputs(run))
