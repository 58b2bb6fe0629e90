"""NVML, kept in a child process because a call that hangs there can not be cancelled."""
