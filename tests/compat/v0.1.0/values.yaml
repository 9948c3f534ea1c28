# One image serves the operator and the sidecar. Every training node must be able to pull it.
image:
  repository: hyperpod-graceful
  tag: ""  # the chart's appVersion if empty
  digest: ""  # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
# For the operator's own pods, as [{name: ...}].
imagePullSecrets: []

injection:
  # false removes the pod webhook: no new pod is injected, and running ones are left as they are.
  enabled: true

# What holds where no pod template, job or namespace has the annotation.
defaults:
  enabled: false
  drainTimeout: ""  # empty: the pod's grace period less 5 s, and at least half of it
  drainSignal: SIGTERM
  gang: false
  container: ""
# The longest that a preempted job can keep its GPUs.
maxDrainTimeout: 2h

sidecar:
  # Added to injected pods, as [{name: ...}]. Each must exist in every namespace that runs jobs.
  imagePullSecrets: []
  port: 17070
  # Keep requests equal to limits, or Guaranteed pods become Burstable.
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {cpu: 100m, memory: 64Mi}

# Narrows the namespaces that we act in. Ours, kube-system and aws-hyperpod are always left out.
namespaceSelector: {}

webhook:
  # Ignore: with the operator down, pods start as stock. Fail: they wait for it.
  failurePolicy: Ignore
  timeoutSeconds: 3

certificates:
  # Renewed when a third of it is left.
  lifetime: 8760h
  certManager:
    enabled: false
    # {name: ..., kind: ...} of an issuer that fills in ca.crt. Empty: the chart makes a private CA.
    issuerRef: {}

replicas: 2
podDisruptionBudget:
  enabled: true
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 512Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
podLabels: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers. Empty admits any source, as the API server's addresses vary by cluster.
  webhookFrom: []
  metricsFrom: []

metrics:
  # Both need the Prometheus operator's CRDs.
  serviceMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
