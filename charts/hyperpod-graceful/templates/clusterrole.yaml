{{- $features := include "graceful.features" . | fromYaml -}}
{{- $kinds := include "graceful.kinds" . | fromYaml -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "graceful.name" . }}
  labels:
    {{- include "graceful.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods, limitranges]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  {{- $crds := list }}
  {{- range $kinds }}
  {{- if contains "." .group }}{{ $crds = append $crds (printf "%s.%s" .plural .group) }}{{ end }}
  - apiGroups: [{{ .group }}]
    resources: [{{ .plural }}]
    verbs: [get, list, watch{{ if $features.release }}, delete{{ end }}]
  {{- end }}
  {{- if and $kinds.TrainJob (not $kinds.JobSet) }}
  # Only its JobSet tells that a pod is a TrainJob's.
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get]
  {{- end }}
  {{- if $features.nodeHealth }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- end }}
  {{- if $features.reports.enabled }}
  - apiGroups: [hyperpod-graceful.io]
    resources: [jobreports]
    verbs: [create, get, list, update, delete]
  {{- end }}
  {{- if $crds }}
  # To notice a CRD if it is installed after us.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [{{ join ", " $crds }}]
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, update]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ include "graceful.name" . }}]
    verbs: [get{{ if not .Values.certificates.certManager.enabled }}, update{{ end }}]
