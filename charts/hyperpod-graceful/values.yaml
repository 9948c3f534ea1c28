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

# false removes a kind's rights, its watch and its pods from the webhook. A kind's CRD need not be installed.
kinds:
  hyperPodPyTorchJob: true
  pyTorchJob: true
  job: true  # indexed ones, and plain ones of one pod that have an annotation of ours
  jobSet: true
  trainJob: true

# What holds where no pod template, job or namespace has the annotation.
defaults:
  enabled: false
  # The kinds that `enabled` here or on a namespace means, besides HyperPodPyTorchJob, such as [PyTorchJob, Job].
  kinds: []
  drainTimeout: ""  # empty: the pod's grace period less 5 s, and at least half of it
  drainSignal: SIGTERM
  gang: false
  container: ""
  checkpoint: "off"  # or auto
# The longest that a preempted job can keep its GPUs.
maxDrainTimeout: 2h

# A JobReport for each enabled job, which outlives the job.
reports:
  enabled: true
  retention: 168h  # after the job's deletion
  maxPerNamespace: 500  # beyond it, the oldest reports of jobs that have ended go early
  # false keeps log lines and exceptions' messages out of reports.
  logText: true

# Saves a checkpoint when HyperPod marks a job's node for replacement or reboot. It lets the operator read nodes.
nodeHealth:
  enabled: true

# Lets the operator delete jobs, which it does only to those with hyperpod-graceful/release-after.
release:
  enabled: false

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
  # Ignore: with the operator down, pods start as stock. Fail: they wait for it,
  # if they are a HyperPodPyTorchJob's or defaults.kinds lists their kind.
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
  # Each gets a policy that opens our ports on injected pods. List only namespaces that deny ingress by default.
  jobNamespaces: []

metrics:
  # Both need the Prometheus operator's CRDs.
  serviceMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap with a Grafana dashboard, for Grafana's sidecar to find.
  dashboard:
    enabled: false
    labels: {}
