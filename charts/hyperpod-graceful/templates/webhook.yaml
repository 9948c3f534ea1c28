{{- define "graceful.webhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
timeoutSeconds: {{ $root.Values.webhook.timeoutSeconds }}
clientConfig:
  service:
    name: {{ include "graceful.name" $root }}
    namespace: {{ $root.Release.Namespace }}
    path: {{ last . }}
namespaceSelector:
  {{- include "graceful.namespaceSelector" $root | nindent 2 }}
{{- end -}}
# The operator, or cert-manager, adds the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "graceful.name" . }}
  labels:
    {{- include "graceful.labels" . | nindent 4 }}
  {{- if .Values.certificates.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ include "graceful.name" . }}
  {{- end }}
webhooks:
  {{- if .Values.injection.enabled }}
  - name: pods.hyperpod-graceful.internal
    {{- include "graceful.webhook" (list . "/pods") | nindent 4 }}
    failurePolicy: {{ .Values.webhook.failurePolicy }}
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: HPJob, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Called again if a later webhook or a LimitRange changes an injected pod, so that the pod can still start.
  - name: repair.hyperpod-graceful.internal
    {{- include "graceful.webhook" (list . "/repair") | nindent 4 }}
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: hyperpod-graceful/injected, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  {{- end }}
  # Only warns. It never refuses a job, and changes none but the dry run of `doctor`.
  - name: jobs.hyperpod-graceful.internal
    {{- include "graceful.webhook" (list . "/jobs") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    rules:
      - apiGroups: [sagemaker.amazonaws.com]
        apiVersions: [v1]
        resources: [hyperpodpytorchjobs]
        operations: [CREATE, UPDATE]
