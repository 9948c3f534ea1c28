apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "graceful.secret" . }}]
    verbs: [get{{ if not .Values.certificates.certManager.enabled }}, update{{ end }}]
