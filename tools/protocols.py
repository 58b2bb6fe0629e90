"""Compiles vgpud/protocols/*.proto into modules and type stubs beside them."""

from __future__ import annotations

import subprocess
import sys

from tools.native import ROOT


def compile_all() -> None:
    sources = sorted(path.relative_to(ROOT) for path in ROOT.glob("vgpud/protocols/*.proto"))
    protoc = (sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--pyi_out=.")
    subprocess.run([*protoc, *sources], cwd=ROOT, check=True)
