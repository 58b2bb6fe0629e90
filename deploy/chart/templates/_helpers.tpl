{{- define "vgpud.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* These take a list of the root and the component. */}}
{{- define "vgpud.labels" -}}
app.kubernetes.io/name: vgpud
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "vgpud.metadata" -}}
name: {{ include "vgpud.name" (first .) }}-{{ last . }}
labels:
  {{- include "vgpud.labels" . | nindent 2 }}
{{- end }}

{{/* An account and its rights. It takes a dict of root, component, rules and perhaps annotations. */}}
{{- define "vgpud.account" -}}
{{- $metadata := include "vgpud.metadata" (list .root .component) | fromYaml }}
{{- with .annotations }}{{ $_ := set $metadata "annotations" . }}{{ end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $metadata | nindent 2 }}
  namespace: {{ .root.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $metadata.name }}, namespace: {{ .root.Release.Namespace }}}
{{- end }}

{{- define "vgpud.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "vgpud.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "vgpud.config" -}}
{{- $paths := .Values.paths }}
{{- $ours := dict "kubernetes" true "simulate" .Values.simulate "listen" "0.0.0.0:9394" "host_root" "/host" "state_dir" $paths.state "run_dir" $paths.run "cdi_dir" (printf "%s/cdi" $paths.state) "plugin" (dict "dialect" .Values.dialect "kubelet_dir" $paths.kubelet) }}
{{- with $paths.driverRoot }}{{ $_ := set $ours "driver_root" . }}{{ end }}
{{- with $paths.hami }}{{ $_ := set $ours "hami_dir" . }}{{ end }}
{{- mergeOverwrite $ours (deepCopy .Values.config) | toToml }}
{{- end }}

{{- define "vgpud.resources" -}}
["nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores", "nvidia.com/priority", "tencent.com/vcuda-core", "tencent.com/vcuda-memory", "alnair/vgpu-memory", "alnair/vgpu-compute"]
{{- end }}

{{- define "vgpud.policyApi" -}}
{{- $found := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" .) }}{{ $found = . }}{{ end }}
{{- end }}
{{- $found }}
{{- end }}

{{- define "vgpud.routing" -}}
{{- if not .Values.scheduler.enabled }}none
{{- else if ne .Values.scheduler.routing "auto" }}{{ .Values.scheduler.routing }}
{{- else if include "vgpud.policyApi" . }}policy
{{- else }}webhook
{{- end }}
{{- end }}
