# The chart with its default values; `make manifests` writes this file.
# Put your image in both places before you apply it:
#   sed 's|hyperpod-graceful:0.3.0|YOUR_IMAGE|' manifests/install.yaml | kubectl apply -f -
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
    app.kubernetes.io/version: "0.3.0"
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
    app.kubernetes.io/version: "0.3.0"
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
    app.kubernetes.io/version: "0.3.0"
---
# Source: hyperpod-graceful/templates/crd.yaml
# Helm installs nothing from crds/ on an upgrade, so this is a template. docs/reference/reports.md explains the fields.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: jobreports.hyperpod-graceful.io
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: hyperpod-graceful.io
  scope: Namespaced
  names: {kind: JobReport, plural: jobreports, singular: jobreport}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Job, type: string, jsonPath: .spec.job}
        - {name: Kind, type: string, jsonPath: .spec.kind, priority: 1}
        - {name: Verdict, type: string, jsonPath: .status.verdict}
        - {name: Protected, type: boolean, jsonPath: .status.protection.protected}
        - {name: Attempts, type: integer, jsonPath: .status.attemptCount}
        - {name: Checkpoint, type: integer, jsonPath: .status.lastStep}
        - {name: Failure, type: string, jsonPath: .status.firstFailure.summary}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What became of one training job. Times are seconds since the epoch.
          type: object
          properties:
            spec:
              type: object
              required: [job, uid]
              properties:
                job: &text {type: string}
                uid: *text
                kind: *text
            status:
              type: object
              properties:
                v: &whole {type: integer}
                created: &number {type: number}
                updated: *number
                verdict: {type: string, enum: [pending, running, suspended, completed, failed, deleted]}
                finished: *number
                gone: *number
                podsLeft: &flag {type: boolean}
                released: *text
                firstFailure: &failure
                  type: object
                  properties:
                    kind: *text
                    summary: *text
                    message: *text
                    rank: *whole
                    pod: *text
                    node: *text
                    at: *number
                    elapsed: *number
                    effect: *flag
                    lines: &texts {type: array, items: *text}
                protection:
                  type: object
                  properties: {protected: *flag, by: *text, warnings: *texts}
                settings:
                  type: array
                  items:
                    type: object
                    properties: {name: *text, value: *text, source: *text}
                checkpoints:
                  type: array
                  items: &checkpoint
                    type: object
                    properties:
                      step: *whole
                      path: *text
                      seconds: *number
                      at: *number
                      reason: *text
                      kept: *number
                      loop: *text
                runId: *text
                loopCheckpoints: {type: array, items: *checkpoint}
                lastStep: *whole
                saves:
                  type: array
                  items:
                    type: object
                    properties: {id: *text, checkpoint: *checkpoint, refusal: *text}
                attemptCount: *whole
                attempts:
                  type: array
                  items:
                    type: object
                    properties:
                      number: *whole
                      key: *text
                      nodes: *whole
                      began: *number
                      ended: *number
                      outcome: *text
                      detail: *text
                      failure: *failure
                      preempted: *flag
                      resumedStep: *whole
                      checkpoint: *checkpoint
                      counted: *flag
                      resumeCheck: *text
                      freshLoops: *texts
                      lostSeconds: *number
                      savingSeconds: *number
                      gpus: *whole
                      unsavedSince: *number
                      lastSeen: *number
                      incidents:
                        type: array
                        items:
                          type: object
                          properties: {kind: *text, text: *text}
                endings:
                  type: array
                  items:
                    type: object
                    properties:
                      id: *text
                      pod: *text
                      at: *number
                      outcome: *text
                      exit: *whole
                      detail: *text
                      seconds: *number
                      cause: *text
                      rank: *whole
                      attempt: *whole
                      training: *text
                outcomes: &counts {type: object, additionalProperties: *whole}
                preemptions:
                  type: object
                  properties: {saved: *whole, unsaved: *whole, keptSeconds: *number}
                gpuSeconds: {type: object, additionalProperties: *number}
                costs: {type: object, additionalProperties: *number}
                gaps:
                  type: array
                  items:
                    type: object
                    properties: {began: *number, ended: *number}
                dropped: *counts
                answeredRequest: *text
                droppedIds: *texts
                countedUntil: *number
                writer: *text
---
# Source: hyperpod-graceful/templates/clusterrole-reports.yaml
# The built-in roles view, edit and admin may read pods' logs, and with this also reports.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hyperpod-graceful-view
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.3.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [hyperpod-graceful.io]
    resources: [jobreports]
    verbs: [get, list, watch]
---
# Source: hyperpod-graceful/templates/clusterrole.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.3.0"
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
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, list, watch]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, list, watch]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [hyperpod-graceful.io]
    resources: [jobreports]
    verbs: [create, get, list, update, delete]
  # To notice a CRD if it is installed after us.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [hyperpodpytorchjobs.sagemaker.amazonaws.com, jobsets.jobset.x-k8s.io, pytorchjobs.kubeflow.org, trainjobs.trainer.kubeflow.org]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, update]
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
    app.kubernetes.io/version: "0.3.0"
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
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hyperpod-graceful-tls]
    verbs: [get, update]
  # One replica at a time writes reports. RBAC cannot narrow `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [hyperpod-graceful]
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
    app.kubernetes.io/version: "0.3.0"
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
    app.kubernetes.io/version: "0.3.0"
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
    app.kubernetes.io/version: "0.3.0"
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
    app.kubernetes.io/version: "0.3.0"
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
        app.kubernetes.io/version: 0.3.0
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
          image: "hyperpod-graceful:0.3.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: HYPERPOD_GRACEFUL_CONFIG
              value: "{\"certManager\":false,\"certificateLifetime\":\"8760h\",\"certificateSecret\":\"hyperpod-graceful-tls\",\"defaults\":{\"checkpoint\":\"off\",\"container\":\"\",\"drain-signal\":\"SIGTERM\",\"drain-timeout\":\"\",\"enabled\":false,\"gang\":false,\"kinds\":\"\"},\"injecting\":true,\"kinds\":[\"HyperPodPyTorchJob\",\"Job\",\"JobSet\",\"PyTorchJob\",\"TrainJob\"],\"maxDrainTimeout\":\"2h\",\"name\":\"hyperpod-graceful\",\"namespace\":\"hyperpod-graceful\",\"namespaceSelector\":{\"matchExpressions\":[{\"key\":\"kubernetes.io/metadata.name\",\"operator\":\"NotIn\",\"values\":[\"aws-hyperpod\",\"kube-system\",\"hyperpod-graceful\"]}]},\"nodeHealth\":true,\"release\":false,\"reports\":{\"enabled\":true,\"logText\":true,\"maxPerNamespace\":500,\"retention\":\"168h\"},\"sidecar\":{\"image\":\"hyperpod-graceful:0.3.0\",\"port\":17070,\"pull_policy\":\"IfNotPresent\",\"pull_secrets\":[],\"resources\":{\"limits\":{\"cpu\":\"100m\",\"memory\":\"64Mi\"},\"requests\":{\"cpu\":\"100m\",\"memory\":\"64Mi\"}}},\"timeoutSeconds\":3}"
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
    app.kubernetes.io/version: "0.3.0"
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
        - {"key":"HPJob","operator":"Exists"}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  - name: pods.job.hyperpod-graceful.internal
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
        - {"key":"batch.kubernetes.io/job-name","operator":"Exists"}
        - {"key":"jobset.sigs.k8s.io/jobset-name","operator":"DoesNotExist"}
        - {key: batch.kubernetes.io/job-completion-index, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Most plain Jobs do not train, so their pods are never held back.
  - name: pods.plainjob.hyperpod-graceful.internal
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
        - {"key":"batch.kubernetes.io/job-name","operator":"Exists"}
        - {"key":"jobset.sigs.k8s.io/jobset-name","operator":"DoesNotExist"}
        - {key: batch.kubernetes.io/job-completion-index, operator: DoesNotExist}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  - name: pods.jobset.hyperpod-graceful.internal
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
        - {"key":"jobset.sigs.k8s.io/jobset-name","operator":"Exists"}
        - {"key":"batch.kubernetes.io/job-completion-index","operator":"Exists"}
        - {"key":"jobset.sigs.k8s.io/replicatedjob-name","operator":"NotIn","values":["dataset-initializer","model-initializer"]}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  - name: pods.pytorchjob.hyperpod-graceful.internal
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
        - {"key":"training.kubeflow.org/job-name","operator":"Exists"}
        - {"key":"training.kubeflow.org/operator-name","operator":"In","values":["pytorchjob-controller"]}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Called again if a later webhook or a LimitRange changes an injected pod, so that the pod can still start.
  - name: repair.hyperpod-graceful.internal
    admissionReviewVersions: [v1]
    timeoutSeconds: 3
    clientConfig:
      service:
        name: hyperpod-graceful
        namespace: hyperpod-graceful
        path: /repair
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - aws-hyperpod
        - kube-system
        - hyperpod-graceful
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: hyperpod-graceful/injected, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # These only warn. They never refuse a job, and change none but the dry run of `doctor`.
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
  - name: jobs.job.hyperpod-graceful.internal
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
    objectSelector:
      matchExpressions:
        - {key: jobset.sigs.k8s.io/jobset-name, operator: DoesNotExist}
    matchConditions:
      - name: indexed-or-annotated
        expression: >-
          has(object.spec.completionMode) && object.spec.completionMode == 'Indexed' ||
          [object, object.spec.template].exists(each, has(each.metadata) && has(each.metadata.annotations) &&
            each.metadata.annotations.exists(key, key.startsWith('hyperpod-graceful')))
    rules:
      - apiGroups: [batch]
        apiVersions: [v1]
        resources: [jobs]
        operations: [CREATE, UPDATE]
  - name: jobs.jobset.hyperpod-graceful.internal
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
      - apiGroups: [jobset.x-k8s.io]
        apiVersions: [v1alpha2]
        resources: [jobsets]
        operations: [CREATE, UPDATE]
  - name: jobs.pytorchjob.hyperpod-graceful.internal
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
      - apiGroups: [kubeflow.org]
        apiVersions: [v1]
        resources: [pytorchjobs]
        operations: [CREATE, UPDATE]
  - name: jobs.trainjob.hyperpod-graceful.internal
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
      - apiGroups: [trainer.kubeflow.org]
        apiVersions: [v1alpha1]
        resources: [trainjobs]
        operations: [CREATE, UPDATE]
