"""Kubernetes: the API server, the kubelet's own records, and what a pod asks for."""
