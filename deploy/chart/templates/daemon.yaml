{{- define "vgpud.daemon.rules" }}
- {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- if ne (dig "plugin" "evict_after_seconds" 1 .Values.config | toString) "0" }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- end }}
{{- $name := printf "%s-daemon" (include "vgpud.name" .) }}
{{- $paths := .Values.paths }}
{{- include "vgpud.account" (dict "root" . "component" "daemon" "rules" (include "vgpud.daemon.rules" .)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "vgpud.metadata" (list . "daemon") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  config.toml: |
    {{- include "vgpud.config" . | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "vgpud.metadata" (list . "daemon") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "vgpud.labels" (list . "daemon") | nindent 6 }}
  # The kubelet can't have two plugins for one resource, even for a moment.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 1, maxSurge: 0}}
  template:
    metadata:
      labels:
        {{- include "vgpud.labels" (list . "daemon") | nindent 8 }}
      annotations:
        checksum/config: {{ include "vgpud.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      # NVML speaks of the host's pids.
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.nodeSelector }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- else if and .Values.gpuLabels (not .Values.simulate) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $key, $value := .Values.gpuLabels }}
              - matchExpressions: [{key: {{ quote $key }}, operator: In, values: [{{ quote $value }}]}]
              {{- end }}
      {{- end }}
      containers:
        - name: vgpud
          {{- include "vgpud.image" . | nindent 10 }}
          args: [serve, --config, /etc/vgpud/config.toml]
          env:
            - {name: VGPUD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # For `kubectl exec … vgpud status`.
            - {name: VGPUD_RUN_DIR, value: {{ quote $paths.run }}}
            {{- if not .Values.simulate }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
            {{- if .Values.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- range $key, $value := .Values.env }}
            - {name: {{ quote $key }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9394}
          # A driver that is not in persistence mode takes seconds to open each card.
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 1, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: {{ .Values.mig }}
            readOnlyRootFilesystem: true
            # Under SELinux it must reach the kubelet's sockets, and label what containers mount.
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add: [DAC_READ_SEARCH, KILL, SYS_PTRACE{{ if .Values.mig }}, SYS_ADMIN{{ end }}]
          # The kubelet is given these paths to mount, so they are the same inside as on the host.
          volumeMounts:
            - {name: config, mountPath: /etc/vgpud, readOnly: true}
            - {name: state, mountPath: {{ quote $paths.state }}}
            - {name: run, mountPath: {{ quote $paths.run }}}
            - {name: device-plugins, mountPath: "{{ $paths.kubelet }}/device-plugins"}
            - {name: pod-resources, mountPath: "{{ $paths.kubelet }}/pod-resources", readOnly: true}
            {{- range $index, $path := $paths.runtimeSockets }}
            - {name: sockets-{{ $index }}, mountPath: "/host{{ $path }}", readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- with $paths.driverRoot }}
            - {name: driver, mountPath: {{ quote . }}, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- with $paths.hami }}
            - {name: hami, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: state, hostPath: {path: {{ quote $paths.state }}, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: {{ quote $paths.run }}, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: "{{ $paths.kubelet }}/device-plugins", type: Directory}}
        - {name: pod-resources, hostPath: {path: "{{ $paths.kubelet }}/pod-resources", type: Directory}}
        {{- range $index, $path := $paths.runtimeSockets }}
        - {name: sockets-{{ $index }}, hostPath: {path: {{ quote $path }}, type: Directory}}
        {{- end }}
        {{- with $paths.driverRoot }}
        - {name: driver, hostPath: {path: {{ quote . }}, type: Directory}}
        {{- end }}
        {{- with $paths.hami }}
        - {name: hami, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
