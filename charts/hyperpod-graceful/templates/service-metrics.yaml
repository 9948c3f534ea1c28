# Headless, because each replica has its own counts.
apiVersion: v1
kind: Service
metadata:
  {{- include "graceful.metadata" (list . "-metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "graceful.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
