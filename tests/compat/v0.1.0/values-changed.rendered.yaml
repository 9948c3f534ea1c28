---
# Source: hyperpod-graceful/templates/networkpolicy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: hyperpod-graceful
      app.kubernetes.io/instance: hyperpod-graceful
  # Egress stays open: the operator calls the API server, and sidecars on any node's or pod's address.
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: webhook}]
      from: [{"ipBlock":{"cidr":"192.0.2.0/24"}}]
    - ports: [{port: metrics}]
      from: [{"namespaceSelector":{"matchLabels":{"name":"monitoring"}}}]
    - ports: [{port: webhook}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: hyperpod-graceful-test}
---
# Source: hyperpod-graceful/templates/serviceaccount.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
---
# Source: hyperpod-graceful/templates/clusterrole.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [pods, limitranges]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [sagemaker.amazonaws.com]
    resources: [hyperpodpytorchjobs]
    verbs: [get, list, watch]
  # To notice the CRD if it is installed after us.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [hyperpodpytorchjobs.sagemaker.amazonaws.com]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, get, update]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [hyperpod-graceful]
    verbs: [get]
---
# Source: hyperpod-graceful/templates/clusterrolebinding.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hyperpod-graceful
subjects:
  - kind: ServiceAccount
    name: hyperpod-graceful
    namespace: hyperpod-graceful
---
# Source: hyperpod-graceful/templates/role.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hyperpod-graceful-issued]
    verbs: [get]
---
# Source: hyperpod-graceful/templates/rolebinding.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: hyperpod-graceful
subjects:
  - kind: ServiceAccount
    name: hyperpod-graceful
    namespace: hyperpod-graceful
---
# Source: hyperpod-graceful/templates/service-metrics.yaml
# Headless, because each replica has its own counts.
apiVersion: v1
kind: Service
metadata:
  name: hyperpod-graceful-metrics
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
# Source: hyperpod-graceful/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# Source: hyperpod-graceful/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: hyperpod-graceful
      app.kubernetes.io/instance: hyperpod-graceful
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: hyperpod-graceful
        app.kubernetes.io/name: hyperpod-graceful
        app.kubernetes.io/version: 0.1.0
        cost-centre: "12"
      annotations:
        example.com/owner: platform
    spec:
      serviceAccountName: hyperpod-graceful
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: [{"name":"operator-pull"}]
      priorityClassName: "important"
      nodeSelector: {"pool":"system"}
      tolerations: [{"key":"system","operator":"Exists"}]
      affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"zone","operator":"Exists"}]}]}}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: hyperpod-graceful
              app.kubernetes.io/instance: hyperpod-graceful
      containers:
        - name: operator
          args: [operator]
          image: "example.com/graceful:7"
          imagePullPolicy: Always
          env:
            - name: HYPERPOD_GRACEFUL_CONFIG
              value: "{\"certManager\":true,\"certificateLifetime\":\"720h\",\"certificateSecret\":\"hyperpod-graceful-issued\",\"defaults\":{\"container\":\"trainer\",\"drain-signal\":\"SIGUSR1\",\"drain-timeout\":\"5m\",\"enabled\":true,\"gang\":true},\"injecting\":true,\"maxDrainTimeout\":\"1h\",\"name\":\"hyperpod-graceful\",\"namespace\":\"hyperpod-graceful\",\"namespaceSelector\":{\"matchExpressions\":[{\"key\":\"kubernetes.io/metadata.name\",\"operator\":\"NotIn\",\"values\":[\"aws-hyperpod\",\"kube-system\",\"hyperpod-graceful\"]},{\"key\":\"tier\",\"operator\":\"Exists\"}],\"matchLabels\":{\"team\":\"research\"}},\"sidecar\":{\"image\":\"example.com/graceful:7\",\"port\":17171,\"pull_policy\":\"Always\",\"pull_secrets\":[\"sidecar-pull\"],\"resources\":{\"limits\":{\"cpu\":\"200m\",\"memory\":\"96Mi\"},\"requests\":{\"cpu\":\"200m\",\"memory\":\"96Mi\"}}},\"timeoutSeconds\":5}"
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
---
# Source: hyperpod-graceful/templates/cert-manager.yaml
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
spec:
  secretName: hyperpod-graceful-issued
  dnsNames: [hyperpod-graceful.hyperpod-graceful.svc]
  duration: 720h
  issuerRef: {"kind":"ClusterIssuer","name":"company"}
---
# Source: hyperpod-graceful/templates/webhook.yaml
# The operator, or cert-manager, adds the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
  annotations:
    cert-manager.io/inject-ca-from: hyperpod-graceful/hyperpod-graceful
webhooks:
  - name: pods.hyperpod-graceful.internal
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
    clientConfig:
      service:
        name: hyperpod-graceful
        namespace: hyperpod-graceful
        path: /pods
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - aws-hyperpod
        - kube-system
        - hyperpod-graceful
      - key: tier
        operator: Exists
      matchLabels:
        team: research
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: HPJob, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Only warns. It never changes or refuses a job.
  - name: jobs.hyperpod-graceful.internal
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
    clientConfig:
      service:
        name: hyperpod-graceful
        namespace: hyperpod-graceful
        path: /jobs
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - aws-hyperpod
        - kube-system
        - hyperpod-graceful
      - key: tier
        operator: Exists
      matchLabels:
        team: research
    failurePolicy: Ignore
    sideEffects: None
    rules:
      - apiGroups: [sagemaker.amazonaws.com]
        apiVersions: [v1]
        resources: [hyperpodpytorchjobs]
        operations: [CREATE, UPDATE]
---
# Source: hyperpod-graceful/templates/prometheusrule.yaml
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
    release: prometheus
spec:
  groups:
    - name: hyperpod-graceful
      rules:
        - alert: HyperPodGracefulDown
          expr: absent(hyperpod_graceful_injections_total)
          for: 5m
          labels: {severity: warning}
          annotations: {summary: No replica is being scraped. New training pods may start as stock.}
        - alert: HyperPodGracefulMissedPods
          expr: sum(increase(hyperpod_graceful_missed_pods_total[15m])) > 0
          labels: {severity: warning}
          annotations: {summary: Pods were not injected. See their InjectionMissed Events.}
        - alert: HyperPodGracefulDrainsTimeOut
          expr: sum(increase(hyperpod_graceful_outcomes_total{outcome="timed-out"}[1h])) > 0
          labels: {severity: info}
          annotations: {summary: Workers were killed at the deadline. See the PodTimedOut Events.}
        - alert: HyperPodGracefulSlowAdmission
          expr: histogram_quantile(0.99, sum by (le) (rate(hyperpod_graceful_admission_seconds_bucket[10m]))) > 1.6666666666666667
          for: 10m
          labels: {severity: warning}
          annotations: {summary: Admissions take over a third of the webhook's timeout.}
        - alert: HyperPodGracefulCertificateExpiring
          expr: min(hyperpod_graceful_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 15m
          labels: {severity: warning}
          annotations: {summary: The webhook's certificate has under a week left. See the operator's log.}
---
# Source: hyperpod-graceful/templates/servicemonitor.yaml
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.1.0"
    release: prometheus
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hyperpod-graceful
      app.kubernetes.io/instance: hyperpod-graceful
  endpoints:
    - port: metrics
