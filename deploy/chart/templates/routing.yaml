{{/* Sends GPU pods to our scheduler, and adds a missing nvidia.com/gpu. Other pods never match. */}}
{{- define "vgpud.lacksCount" -}}
has(c.resources) && has(c.resources.limits) && !('nvidia.com/gpu' in c.resources.limits) && ['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores'].exists(n, n in c.resources.limits)
{{- end }}

{{- define "vgpud.anyContainer" -}}
(object.spec.containers.exists(c, {{ . }}) || (has(object.spec.initContainers) && object.spec.initContainers.exists(c, {{ . }})))
{{- end }}

{{- define "vgpud.isUnrouted" -}}
(!has(object.spec.nodeName) && object.spec.schedulerName == 'default-scheduler')
{{- end }}

{{- define "vgpud.matchConditions" -}}
{{- $hasGpu := printf "has(c.resources) && has(c.resources.limits) && %s.exists(n, n in c.resources.limits)" (include "vgpud.resources" .) -}}
matchConditions:
  - name: has-gpu
    expression: {{ include "vgpud.anyContainer" $hasGpu | quote }}
  - name: needs-an-edit
    expression: {{ printf "%s || %s" (include "vgpud.isUnrouted" .) (include "vgpud.anyContainer" (include "vgpud.lacksCount" .)) | quote }}
{{- end }}

{{- define "vgpud.exemptions" -}}
{{- range list "namespaceSelector" "objectSelector" }}
{{ . }}:
  matchExpressions:
    - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
    - {key: vgpud.io/routing, operator: NotIn, values: [ignore]}
{{- end }}
{{- end }}

{{- $routing := include "vgpud.routing" . }}
{{- $rule := `{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}` }}
{{- if eq $routing "policy" }}
{{- $api := include "vgpud.policyApi" . | default "admissionregistration.k8s.io/v1" }}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "vgpud.metadata" (list . "routing") | nindent 2 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules: [{{ $rule }}]
    {{- include "vgpud.exemptions" . | trim | nindent 4 }}
  {{- include "vgpud.matchConditions" . | nindent 2 }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          {{ include "vgpud.isUnrouted" . }}
          ? [JSONPatch{op: 'add', path: '/spec/schedulerName', value: {{ quote .Values.scheduler.name }}}] : []
    {{- range list "containers" "initContainers" }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !has(object.spec.{{ . }}) ? [] : object.spec.{{ . }}.transformList(i, c,
          {{ include "vgpud.lacksCount" . }},
          JSONPatch{op: 'add', path: '/spec/{{ . }}/' + string(i) + '/resources/limits/nvidia.com~1gpu', value: '1'})
    {{- end }}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "vgpud.metadata" (list . "routing") | nindent 2 }}
spec:
  policyName: {{ include "vgpud.name" . }}-routing
{{- else if eq $routing "webhook" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "vgpud.metadata" (list . "webhook") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "vgpud.labels" (list . "scheduler") | nindent 4 }}
  ports: [{name: webhook, port: 443, targetPort: webhook}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "vgpud.metadata" (list . "webhook") | nindent 2 }}
# The extender fills in its certificate, and adds a twin of this hook with its pod's address.
webhooks:
  - name: by-service.vgpud.io
    clientConfig: {service: {name: {{ include "vgpud.name" . }}-webhook, namespace: {{ .Release.Namespace }}, path: /mutate}}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    rules: [{{ $rule }}]
    {{- include "vgpud.exemptions" . | trim | nindent 4 }}
    {{- include "vgpud.matchConditions" . | nindent 4 }}
{{- end }}
