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
{{- $kinds := include "graceful.kinds" . | fromYaml }}
webhooks:
  {{- if .Values.injection.enabled }}
  {{- /* Fail holds back only the kinds that defaults.kinds lists. A TrainJob's pods look like a JobSet's. */}}
  {{- $listed := .Values.defaults.kinds | default list }}
  {{- range $name, $kind := $kinds }}
  {{- if not (and (eq $name "TrainJob") $kinds.JobSet) }}
  {{- $strict := or (not $kind.webhook) (has $name $listed) (and (eq $name "JobSet") (has "TrainJob" $listed)) }}
  - name: pods.{{ $kind.webhook }}hyperpod-graceful.internal
    {{- include "graceful.webhook" (list $ "/pods") | nindent 4 }}
    failurePolicy: {{ if $strict }}{{ $.Values.webhook.failurePolicy }}{{ else }}Ignore{{ end }}
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        {{- range $kind.pods }}
        - {{ toJson . }}
        {{- end }}
        {{- if eq $name "Job" }}
        - {key: batch.kubernetes.io/job-completion-index, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Most plain Jobs do not train, so their pods are never held back.
  - name: pods.plainjob.hyperpod-graceful.internal
    {{- include "graceful.webhook" (list $ "/pods") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        {{- range $kind.pods }}
        - {{ toJson . }}
        {{- end }}
        - {key: batch.kubernetes.io/job-completion-index, operator: DoesNotExist}
        {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  {{- end }}
  {{- end }}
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
  # These only warn. They never refuse a job, and change none but the dry run of `doctor`.
  {{- range $name, $kind := $kinds }}
  - name: jobs.{{ $kind.webhook }}hyperpod-graceful.internal
    {{- include "graceful.webhook" (list $ "/jobs") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    {{- if eq $name "Job" }}
    objectSelector:
      matchExpressions:
        - {key: jobset.sigs.k8s.io/jobset-name, operator: DoesNotExist}
    matchConditions:
      - name: indexed-or-annotated
        expression: >-
          has(object.spec.completionMode) && object.spec.completionMode == 'Indexed' ||
          [object, object.spec.template].exists(each, has(each.metadata) && has(each.metadata.annotations) &&
            each.metadata.annotations.exists(key, key.startsWith('hyperpod-graceful')))
    {{- end }}
    rules:
      - apiGroups: [{{ $kind.group }}]
        apiVersions: [{{ $kind.version }}]
        resources: [{{ $kind.plural }}]
        operations: [CREATE, UPDATE]
  {{- end }}
