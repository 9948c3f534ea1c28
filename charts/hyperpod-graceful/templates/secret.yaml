{{- if not .Values.certificates.certManager.enabled }}
# The operator fills it in. So rendering repeats exactly, and the operator needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  {{- include "graceful.metadata" (list . "-tls") | nindent 2 }}
{{- end }}
