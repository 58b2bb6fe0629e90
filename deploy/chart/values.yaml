image:
  repository: vgpud
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Simulated cards on every node, for trying it with no GPU.
simulate: false

# Whose resource names pods use: hami, tencent or alnair.
dialect: hami

# Any other settings of config.example.toml, such as {placement: binpack, plugin: {slots_per_card: 20}}.
config: {}
# Further variables for the daemon, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# On the host.
paths:
  # MicroK8s: /var/snap/microk8s/common/var/lib/kubelet
  kubelet: /var/lib/kubelet
  # Records, and the shim. It must not be mounted noexec.
  state: /var/lib/vgpud
  # Policies and ledgers. Keep it on a tmpfs.
  run: /run/vgpud
  # Where the runtime's socket is looked for. MicroK8s: [/var/snap/microk8s/common/run]
  runtimeSockets: [/run]
  # With the GPU Operator's driver container: /run/nvidia/driver
  driverRoot: ""
  # To report containers that are still on HAMi's library: /usr/local/vgpu/containers
  hami: ""

# Where NVIDIA's is not the default runtime, as on k3s: nvidia
runtimeClassName: ""
# NVML shows MIG instances only to a process with CAP_SYS_ADMIN.
mig: false

# With neither this nor `simulate`, the daemon runs on nodes that have any one of `gpuLabels`.
nodeSelector: {}
gpuLabels:
  gpu: "on"
  nvidia-device-enable: enable
  nvidia.com/gpu.present: "true"
  feature.node.kubernetes.io/pci-10de.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
priorityClassName: system-node-critical
resources:
  requests: {cpu: 50m, memory: 128Mi}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9394"

# Sends each pod to a card where it fits. Turned off, the stock scheduler places pods by node totals.
scheduler:
  enabled: true
  name: vgpud-scheduler
  # Pods that name these are served too. Empty it while HAMi's own scheduler runs.
  otherNames: [hami-scheduler]
  # How GPU pods reach it: policy, webhook, none, or auto for a policy where the cluster has that.
  routing: auto
  # binpack or spread, for a pod that names neither.
  nodePolicy: binpack
  # Also export metrics under these names: hami, hami-old.
  metricNames: []
  kubeImage:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # the cluster's version
    pullPolicy: IfNotPresent
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  podAnnotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9395"
