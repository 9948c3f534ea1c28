{{- if .Values.metrics.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
    {{- with .Values.metrics.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "graceful.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      # Without this, a job's `namespace` label would be replaced by the operator's own.
      honorLabels: true
{{- end }}
