# 4 GiB, and at least 30% of a card's time, up to 60%. For `dialect: hami`.
# With `simulate: true` every GPU container gets vgpud-load. On a real card, run your own image.
apiVersion: v1
kind: Pod
metadata:
  name: hami-example
  annotations:
    vgpud.io/max-cores: "60"
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: debian:stable-slim
      command: [vgpud-load, --memory-mib, "16384", --seconds, "3600"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 4096
          nvidia.com/gpucores: 30
