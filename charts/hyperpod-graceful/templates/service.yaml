apiVersion: v1
kind: Service
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    {{- include "graceful.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
