"""Marks for tests of what only some systems have."""

import os
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="this is about Linux")
on_posix = pytest.mark.skipif(os.name != "posix", reason="this is about POSIX systems")
