"""The sample workload, as a tenant."""

import subprocess

from vgpud import paths


def load(node, flags, shape="--kernel-us 1000"):
    command = [paths.SAMPLE_LOAD, "--seconds", "120", *shape.split()]
    program = node.run(flags.split(), command, stdout=subprocess.PIPE)
    assert program.stdout.readline()
    return program
