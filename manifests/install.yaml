# The chart with its default values; `make manifests` writes this file.
# Put your image in both places before you apply it:
#   sed 's|hyperpod-graceful:0.2.0|YOUR_IMAGE|' manifests/install.yaml | kubectl apply -f -
apiVersion: v1
kind: Namespace
metadata:
  name: hyperpod-graceful
---
# Source: hyperpod-graceful/templates/poddisruptionbudget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hyperpod-graceful
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
spec:
  # So that a single or a broken replica never blocks a node's drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: hyperpod-graceful
      app.kubernetes.io/instance: hyperpod-graceful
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
    app.kubernetes.io/version: "0.2.0"
---
# Source: hyperpod-graceful/templates/secret.yaml
# The operator fills it in. So rendering repeats exactly, and the operator needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: hyperpod-graceful-tls
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
---
# Source: hyperpod-graceful/templates/clusterrole.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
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
    verbs: [get, update]
---
# Source: hyperpod-graceful/templates/clusterrolebinding.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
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
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hyperpod-graceful-tls]
    verbs: [get, update]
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
    app.kubernetes.io/version: "0.2.0"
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
    app.kubernetes.io/version: "0.2.0"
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
    app.kubernetes.io/version: "0.2.0"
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
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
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
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: hyperpod-graceful
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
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
          image: "hyperpod-graceful:0.2.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: HYPERPOD_GRACEFUL_CONFIG
              value: "{\"certManager\":false,\"certificateLifetime\":\"8760h\",\"certificateSecret\":\"hyperpod-graceful-tls\",\"defaults\":{\"container\":\"\",\"drain-signal\":\"SIGTERM\",\"drain-timeout\":\"\",\"enabled\":false,\"gang\":false},\"injecting\":true,\"maxDrainTimeout\":\"2h\",\"name\":\"hyperpod-graceful\",\"namespace\":\"hyperpod-graceful\",\"namespaceSelector\":{\"matchExpressions\":[{\"key\":\"kubernetes.io/metadata.name\",\"operator\":\"NotIn\",\"values\":[\"aws-hyperpod\",\"kube-system\",\"hyperpod-graceful\"]}]},\"sidecar\":{\"image\":\"hyperpod-graceful:0.2.0\",\"port\":17070,\"pull_policy\":\"IfNotPresent\",\"pull_secrets\":[],\"resources\":{\"limits\":{\"cpu\":\"100m\",\"memory\":\"64Mi\"},\"requests\":{\"cpu\":\"100m\",\"memory\":\"64Mi\"}}},\"timeoutSeconds\":3}"
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 192Mi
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
# Source: hyperpod-graceful/templates/webhook.yaml
# The operator, or cert-manager, adds the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
webhooks:
  - name: pods.hyperpod-graceful.internal
    admissionReviewVersions: [v1]
    timeoutSeconds: 3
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
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: HPJob, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Only warns. It never changes or refuses a job.
  - name: jobs.hyperpod-graceful.internal
    admissionReviewVersions: [v1]
    timeoutSeconds: 3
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
    failurePolicy: Ignore
    sideEffects: None
    rules:
      - apiGroups: [sagemaker.amazonaws.com]
        apiVersions: [v1]
        resources: [hyperpodpytorchjobs]
        operations: [CREATE, UPDATE]
