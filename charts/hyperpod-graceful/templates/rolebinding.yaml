apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "graceful.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "graceful.name" . }}
    namespace: {{ .Release.Namespace }}
