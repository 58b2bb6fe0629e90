# 4 GiB and 30% of a card's time. For `dialect: alnair`.
# With `simulate: true` every GPU container gets vgpud-load. On a real card, run your own image.
apiVersion: v1
kind: Pod
metadata:
  name: alnair-example
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: debian:stable-slim
      command: [vgpud-load, --memory-mib, "16384", --seconds, "3600"]
      resources:
        limits:
          alnair/vgpu-memory: 4
          alnair/vgpu-compute: 30
