{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
spec:
  # So that a single or a broken replica never blocks a node's drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "graceful.selector" . | nindent 6 }}
{{- end }}
