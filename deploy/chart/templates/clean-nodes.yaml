{{- define "vgpud.clean.rules" }}
- {apiGroups: [""], resources: [nodes], verbs: [list]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- include "vgpud.account" (dict "root" . "component" "clean" "rules" (include "vgpud.clean.rules" .) "annotations" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "vgpud.metadata" (list . "clean") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    spec:
      serviceAccountName: {{ include "vgpud.name" . }}-clean
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: clean-nodes
          {{- include "vgpud.image" . | nindent 10 }}
          args: [clean-nodes]
          {{- include "vgpud.unprivileged" . | nindent 10 }}
