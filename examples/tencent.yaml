# 4 GiB, and at least 30% of a card's time, up to 60%. For `dialect: tencent`.
# With `simulate: true` every GPU container gets vgpud-load. On a real card, run your own image.
apiVersion: v1
kind: Pod
metadata:
  name: tencent-example
  annotations:
    tencent.com/vcuda-core-limit: "60"
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: debian:stable-slim
      command: [vgpud-load, --memory-mib, "16384", --seconds, "3600"]
      resources:
        limits:
          tencent.com/vcuda-core: 30
          tencent.com/vcuda-memory: 16
