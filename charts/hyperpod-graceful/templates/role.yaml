apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "graceful.secret" . }}]
    verbs: [get{{ if not .Values.certificates.certManager.enabled }}, update{{ end }}]
  # One replica at a time writes reports. RBAC cannot narrow `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "graceful.name" . }}]
    verbs: [get, update]
