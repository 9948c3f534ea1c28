{{- range .Values.networkPolicy.jobNamespaces }}
---
# Opens our ports in a namespace that denies ingress by default.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "graceful.name" $ }}-jobs
  namespace: {{ . | quote }}
  labels:
    {{- include "graceful.labels" $ | nindent 4 }}
spec:
  podSelector: &injected
    matchLabels: {hyperpod-graceful/injected: "true"}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $.Values.sidecar.port }}}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels:
              {{- include "graceful.selector" $ | nindent 14 }}
    # The job link is on the port after the sidecar's.
    - ports: [{port: {{ add1 $.Values.sidecar.port }}}]
      from:
        - podSelector: *injected
{{- end }}
