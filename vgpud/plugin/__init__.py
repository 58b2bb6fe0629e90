"""The kubelet's device plugin, and all else that makes a node serve pods."""
