{{- $features := include "graceful.features" . | fromYaml -}}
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
  - apiGroups: [sagemaker.amazonaws.com]
    resources: [hyperpodpytorchjobs]
    verbs: [get, list, watch{{ if $features.release }}, delete{{ end }}]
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
  # To notice the CRD if it is installed after us.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [hyperpodpytorchjobs.sagemaker.amazonaws.com]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, update]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ include "graceful.name" . }}]
    verbs: [get{{ if not .Values.certificates.certManager.enabled }}, update{{ end }}]
