"""Calibrate: give the markers of an annotated graph their scales, from data."""

from __future__ import annotations

from typing import Any

from relayq.errors import Error
from relayq.ir import IRModule, require_module
from relayq.passes.quantization import markers
from relayq.passes.quantization.attributes import SIZES
from relayq.passes.quantization.calibration.calibrator import Calibrator
from relayq.passes.quantization.calibration.diagnosis import check_data, warn
from relayq.passes.quantization.calibration.draft import with_grids
from relayq.passes.quantization.calibration.weights import settle_weights
from relayq.passes.quantization.config import QConfig, current_qconfig
from relayq.passes.quantization.layers import name_layers
from relayq.passes.quantization.profiling.observe import adopted, observe, tensors_to_profile
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.running import Compiler
from relayq.passes.quantization.scales import global_grid


class Calibrate:
    """Fill in the scales from a dataset or a `Profile`. `compiler` makes a function runnable."""

    def __init__(
        self, dataset: Any, compiler: Compiler, *, profile: Profile | None = None, **options: Any
    ) -> None:
        if isinstance(dataset, Profile) and profile is None:
            dataset, profile = None, dataset
        if profile is not None and not isinstance(profile, Profile):
            raise Error(
                "profile must come from relayq.profile or relayq.load_profile, "
                f"but is a {type(profile).__name__}"
            )
        if profile is not None and dataset is not None:
            raise Error("pass a dataset or a profile, not both; `Profile.merge` joins two profiles")
        self.config = current_qconfig().updated(**options)
        self.dataset, self.profile, self.compiler = dataset, profile, compiler
        mode = self.config.calibrate_mode
        if dataset is None and profile is None and mode not in ("auto", "global_scale"):
            raise Error(f"calibrate_mode={mode!r} needs data: pass a dataset or a profile")

    def __call__(self, mod: IRModule) -> IRModule:
        mod = name_layers(require_module(mod))
        if self.dataset is None and self.profile is None:
            return _without_data(mod, self.config)
        calibrator = self.calibrator(mod)
        calibrator.warn_of_damage(calibrator.result)
        return calibrator.result

    def calibrator(self, mod: IRModule, *, any_floats: bool = False) -> Calibrator:
        """With `any_floats`, the profile also serves whichever layers are later kept in float."""
        config = self.config
        function, plain = markers.strip(mod.main)
        if self.profile is None:
            tensors = [plain[node] for node in mod.main.nodes if markers.grid_of(node)]
            tensors += tensors_to_profile(function) if any_floats else []
            plain_ranges = config.calibrate_mode in ("max", "global_scale")
            profile = observe(
                function, tensors, self.dataset, self.compiler, ranges_only=plain_ranges
            )
        else:
            profile = adopted(self.profile, function, self.compiler)
        if config.calibrate_mode != "global_scale":
            check_data(list((self.profile or profile).samples.values()))
        mod = mod.with_attrs(**{SIZES: tuple(profile.sizes.items())})
        return Calibrator(mod, profile, config, self.compiler)

    def __repr__(self) -> str:
        return "Calibrate()"


def _without_data(mod: IRModule, config: QConfig) -> IRModule:
    if config.calibrate_mode == "auto":
        warn(
            f"there is no calibration data, so activations are clipped at {config.global_scale:g} "
            "whatever their range: pass a dataset, or calibrate_mode='global_scale' to accept this"
        )
    function = with_grids(mod.main, lambda marker: global_grid(config))
    return mod.with_main(settle_weights(function, config))
