# Every section of the release's values, changed from its defaults.
image: {repository: example.com/graceful, tag: "7", digest: "", pullPolicy: Always}
imagePullSecrets: [{name: operator-pull}]
injection: {enabled: true}
defaults: {enabled: true, drainTimeout: 5m, drainSignal: SIGUSR1, gang: true, container: trainer, checkpoint: auto}
maxDrainTimeout: 1h
sidecar:
  imagePullSecrets: [{name: sidecar-pull}]
  port: 17171
  resources:
    requests: {cpu: 200m, memory: 96Mi}
    limits: {cpu: 200m, memory: 96Mi}
namespaceSelector:
  matchLabels: {team: research}
  matchExpressions: [{key: tier, operator: Exists}]
webhook: {failurePolicy: Fail, timeoutSeconds: 5}
certificates:
  lifetime: 720h
  certManager: {enabled: true, issuerRef: {name: company, kind: ClusterIssuer}}
replicas: 3
podDisruptionBudget: {enabled: false}
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}
priorityClassName: important
nodeSelector: {pool: system}
tolerations: [{key: system, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]
podAnnotations: {example.com/owner: platform}
podLabels: {cost-centre: "12"}
networkPolicy:
  enabled: true
  webhookFrom: [{ipBlock: {cidr: 192.0.2.0/24}}]
  metricsFrom: [{namespaceSelector: {matchLabels: {name: monitoring}}}]
metrics:
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  prometheusRule: {enabled: true, labels: {release: prometheus}}
  dashboard: {enabled: true, labels: {grafana: platform}}
reports: {enabled: true, retention: 24h, maxPerNamespace: 50, logText: false}
nodeHealth: {enabled: false}
release: {enabled: true}
