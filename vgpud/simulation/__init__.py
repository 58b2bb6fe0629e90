"""Setting up the simulated driver in simulator/, and reading its truth."""
