apiVersion: v2
name: vgpud
description: Share NVIDIA GPUs, each container held to its own memory and its own part of the time
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
