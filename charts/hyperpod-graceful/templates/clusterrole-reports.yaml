{{- if (include "graceful.features" . | fromYaml).reports.enabled }}
# The built-in roles view, edit and admin may read pods' logs, and with this also reports.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "graceful.name" . }}-view
  labels:
    {{- include "graceful.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [hyperpod-graceful.io]
    resources: [jobreports]
    verbs: [get, list, watch]
{{- end }}
