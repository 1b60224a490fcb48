"""A quantized model in a few lines: how right it is, what it runs in, and what costs most."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from relayq.ir import IRModule
from relayq.ir.language import LOGITS, language_of
from relayq.ops.formats import FORMATS
from relayq.passes.decoding import kl_divergence
from relayq.passes.quantization.attributes import ACCURACY
from relayq.passes.quantization.layers import nested_nodes
from relayq.report.errors import LayerError, OutputError, decibel_text, share_text
from relayq.report.layers import LayerRow

SHOWN = 3
_PRECISIONS = list(dict.fromkeys(each.precision for each in FORMATS.values()))


@dataclass(frozen=True)
class Verdict:
    """What a module tells of itself. `lines` adds what a comparison measured."""

    estimates: dict[str, float | None]  # by output, in dB; None where there is none
    layers: Sequence[LayerRow]
    weight_bytes: int
    is_of_text: bool = False

    @staticmethod
    def of(qmod: IRModule, layers: Sequence[LayerRow]) -> Verdict:
        known = dict(qmod.attrs.get(ACCURACY, ()))
        arrays = {id(x.value): x.value.nbytes for x, _ in nested_nodes(qmod.main) if x.is_const}
        is_of_text = language_of(qmod) is not None
        names = [LOGITS] if is_of_text else qmod.main.output_names
        return Verdict({x: known.get(x) for x in names}, layers, sum(arrays.values()), is_of_text)

    @property
    def shares(self) -> dict[str, float]:
        """Of the multiply-adds, by precision."""
        total = max(sum(row.macs for row in self.layers), 1)
        return {
            kind: sum(row.macs for row in rows) / total
            for kind in _PRECISIONS
            if (rows := [row for row in self.layers if row.precision == kind])
        }

    def lines(
        self, outputs: Sequence[OutputError] = (), worst: Sequence[LayerError] = (), on: str = ""
    ) -> list[str]:
        """`on` says what data the `outputs` and the `worst` layers were measured on."""
        measured = {output.name: output for output in outputs}
        lines = [
            f"{name}: {'; '.join(parts)}."
            for name, estimate in self.estimates.items()
            if (parts := self._of_output(estimate, measured.get(name), on))
        ]
        lines += [self._formats(), self._weights()]
        if own := [f"{row.name} ({decibel_text(row.own_sqnr_db)} dB)" for row in worst]:
            lines.append(f"Largest errors of their own: {', '.join(own)}.")
        if "int8" in self.shares and (slow := self._slowest()):
            lines.append(f"Most work outside int8: {', '.join(slow)}.")
        return lines

    def _of_output(self, estimate: float | None, found: OutputError | None, on: str) -> list[str]:
        parts = [] if estimate is None else [f"an estimated {estimate:.1f} dB SQNR on new data"]
        if estimate is not None and self.is_of_text:
            parts = [f"an estimated KL divergence of {kl_divergence(estimate):.2g} on new text"]
        if not parts and any(row.is_integer for row in self.layers):
            parts = ["no estimate, which takes calibration samples to check on"]
        if found is not None:
            figures = {
                "{} dB" if found.max_error else "{}": decibel_text(found.sqnr_db),
                "{} equal": share_text(found.agreement),
                "{} top-1 agreement": share_text(found.top1_agreement),
            }
            if texts := [form.format(text) for form, text in figures.items() if text]:
                parts.append(f"{' and '.join(texts)} on {on}")
        return parts

    def _formats(self) -> str:
        counts = Counter(row.precision for row in self.layers)
        parts = [
            f"{share_text(share)} {kind} ({counts[kind]} layer{'s' * (counts[kind] != 1)})"
            for kind, share in self.shares.items()
        ]
        return f"Multiply-adds: {', '.join(parts) or 'none'}."

    def _weights(self) -> str:
        bits = [row.weight_bits for row in self.layers if row.weight_bits]
        packed = f", with 4 bits in {bits.count(4)} of {len(bits)} layers" if 4 in bits else ""
        return f"Weights: {self.weight_bytes:,} bytes{packed}."

    def _slowest(self) -> list[str]:
        wide = [row for row in self.layers if row.precision != "int8" and row.macs]
        total = sum(row.macs for row in self.layers)
        largest = sorted(wide, key=lambda row: -row.macs)[:SHOWN]
        return [f"{x.name} ({x.precision}, {share_text(x.macs / total)})" for x in largest]
