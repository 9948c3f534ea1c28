{{- /* Values that --reuse-values brings along may have no metrics.dashboard. */ -}}
{{- $dashboard := .Values.metrics.dashboard | default dict -}}
{{- if $dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "graceful.metadata" (list . "-dashboard") | nindent 2 }}
    {{- /* Grafana's sidecar loads the ConfigMaps that have this label. */}}
    {{- $dashboard.labels | default (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  hyperpod-graceful.json: |
    {{- .Files.Get "files/dashboard.yaml" | fromYaml | toPrettyJson | nindent 4 }}
{{- end }}
