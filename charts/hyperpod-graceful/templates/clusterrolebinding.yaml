apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "graceful.name" . }}
  labels:
    {{- include "graceful.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "graceful.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "graceful.name" . }}
    namespace: {{ .Release.Namespace }}
