{{- define "graceful.name" -}}
{{- ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "graceful.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "graceful.labels" -}}
{{ include "graceful.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of a namespaced object. Takes the root and a suffix for its name. */}}
{{- define "graceful.metadata" -}}
{{- $root := first . -}}
name: {{ include "graceful.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "graceful.labels" $root | nindent 2 }}
{{- end }}

{{- define "graceful.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{/* cert-manager gets a Secret of its own, so that switching to it or back needs no clean-up. */}}
{{- define "graceful.secret" -}}
{{ include "graceful.name" . }}-{{ ternary "issued" "tls" .Values.certificates.certManager.enabled }}
{{- end }}

{{- define "graceful.namespaceSelector" -}}
{{- $never := list "aws-hyperpod" "kube-system" .Release.Namespace | uniq -}}
{{- $rule := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $never -}}
{{- $rules := prepend (.Values.namespaceSelector.matchExpressions | default list) $rule -}}
{{ set (deepCopy .Values.namespaceSelector) "matchExpressions" $rules | toYaml }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out any value that the stored release lacks, so each has its default here too. */}}
{{- define "graceful.features" -}}
{{- $values := pick .Values "reports" "nodeHealth" "release" -}}
reports:
  enabled: {{ dig "reports" "enabled" true $values }}
  retention: {{ dig "reports" "retention" "168h" $values }}
  maxPerNamespace: {{ dig "reports" "maxPerNamespace" 500 $values | int }}
  logText: {{ dig "reports" "logText" true $values }}
nodeHealth: {{ dig "nodeHealth" "enabled" true $values }}
release: {{ dig "release" "enabled" false $values }}
{{- end }}

{{/* The kinds of job that are switched on, from files/kinds.yaml. A value that is left out counts as true. */}}
{{- define "graceful.kinds" -}}
{{- $on := dict -}}
{{- range $name, $kind := .Files.Get "files/kinds.yaml" | fromYaml -}}
{{- if dig "kinds" $kind.value true (pick $.Values "kinds") }}{{ $_ := set $on $name $kind }}{{ end -}}
{{- end -}}
{{ toYaml $on }}
{{- end }}

{{- define "graceful.config" -}}
kinds: {{ include "graceful.kinds" . | fromYaml | keys | sortAlpha | toJson }}
{{ include "graceful.features" . }}
name: {{ include "graceful.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
injecting: {{ .Values.injection.enabled }}
defaults:
  enabled: {{ .Values.defaults.enabled }}
  drain-timeout: {{ .Values.defaults.drainTimeout | toJson }}
  drain-signal: {{ .Values.defaults.drainSignal }}
  gang: {{ .Values.defaults.gang }}
  container: {{ .Values.defaults.container | quote }}
  checkpoint: {{ .Values.defaults.checkpoint | default "off" | quote }}
  kinds: {{ .Values.defaults.kinds | default list | join "," | quote }}
maxDrainTimeout: {{ .Values.maxDrainTimeout | toJson }}
sidecar:
  image: {{ include "graceful.image" . | quote }}
  pull_policy: {{ .Values.image.pullPolicy }}
  pull_secrets: [{{ range .Values.sidecar.imagePullSecrets }}{{ .name | quote }}, {{ end }}]
  port: {{ .Values.sidecar.port }}
  resources: {{ .Values.sidecar.resources | default dict | toJson }}
namespaceSelector:
  {{- include "graceful.namespaceSelector" . | nindent 2 }}
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
certificateSecret: {{ include "graceful.secret" . }}
certificateLifetime: {{ .Values.certificates.lifetime }}
certManager: {{ .Values.certificates.certManager.enabled }}
{{- end }}

{{/* What the operator's pods and the test's have in common. */}}
{{- define "graceful.pod" -}}
serviceAccountName: {{ include "graceful.name" . }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "graceful.container" -}}
image: {{ include "graceful.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
env:
  - name: HYPERPOD_GRACEFUL_CONFIG
    value: {{ include "graceful.config" . | fromYaml | toJson | quote }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
