{{- if .Values.injection.enabled }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "graceful.name" . }}-test
  namespace: {{ .Release.Namespace }}
  # Not the operator's labels, or its Service would send admissions here.
  labels:
    app.kubernetes.io/name: {{ .Chart.Name }}-test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "graceful.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      command: [python, -m, hyperpod_graceful.webhook.selftest]
      {{- include "graceful.container" . | nindent 6 }}
{{- end }}
