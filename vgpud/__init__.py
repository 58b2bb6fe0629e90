"""Share an NVIDIA GPU: each tenant gets its own memory and its own part of the GPU's time."""

__version__ = "0.1.0"
