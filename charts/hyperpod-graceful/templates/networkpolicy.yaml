{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "graceful.selector" . | nindent 6 }}
  # Egress stays open: the operator calls the API server, and sidecars on any node's or pod's address.
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: webhook}]
      from: {{ toJson .Values.networkPolicy.webhookFrom }}
    - ports: [{port: metrics}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
    - ports: [{port: webhook}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: {{ .Chart.Name }}-test}
{{- end }}
