"""Docker, Podman, containerd and CRI: which containers run, and which pids are in each."""
