"""A chain of dense layers with known faults, and a browser to show reports in."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import relayq
from relayq import nn

WIDTH = 16


def chain(widths=(WIDTH,) * 4, *, fragile=(), names=None, batch="n"):
    """Dense layers with ReLUs. A fragile one has a huge weight on an input that is always zero.

    That weight sets the scale, which leaves the others a few levels.
    """
    rng = np.random.default_rng(0)
    x = y = relayq.var("x", shape=(batch, WIDTH))
    for index, (inputs, outputs) in enumerate(zip((WIDTH, *widths), widths, strict=False)):
        weight = rng.normal(size=(outputs, inputs)) * np.sqrt(2 / inputs)
        bias = rng.normal(0, 0.1, outputs)
        if index < len(widths) - 1:
            weight[0], bias[0] = 0, 0
        weight[:, 0] = 25 if index in fragile else 0
        y = nn.dense(y, relayq.const(weight, "float32"))
        y = y.replace(name=names[index]) if names else y
        y = y + relayq.const(bias, "float32")
        y = nn.relu(y) if index < len(widths) - 1 else y
    return relayq.IRModule.from_expr(relayq.Function([x], y, ["y"]))


def rows(count=64, seed=0):
    values = np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(np.float32)
    values[:, 0] = 0
    return values


def run(mod, x):
    return relayq.build(mod, target="reference")(x)


def float_layers(qmod):
    return [row.name for row in relayq.layers(qmod) if row.precision == "float32"]


def in_browser(page, folder):
    """The document, as Chromium has it once the page has loaded."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={folder / 'profile'}", "--window-size=1280,900", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # it does not start as root otherwise
    done = subprocess.run(
        [browser, *flags, page.as_uri()], capture_output=True, check=True, timeout=180
    )
    return done.stdout.decode()
