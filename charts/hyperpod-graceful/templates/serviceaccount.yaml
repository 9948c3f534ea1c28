apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
