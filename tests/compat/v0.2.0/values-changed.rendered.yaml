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
    app.kubernetes.io/version: "0.2.0"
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
    app.kubernetes.io/version: "0.2.0"
---
# Source: hyperpod-graceful/templates/dashboard.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: hyperpod-graceful-dashboard
  namespace: hyperpod-graceful
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
    grafana: platform
data:
  hyperpod-graceful.json: |
    {
      "panels": [
        {
          "gridPos": {
            "h": 1,
            "true": 0,
            "w": 24,
            "x": 0
          },
          "id": 1,
          "title": "What did we save?",
          "type": "row"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "description": "Training since the checkpoint before, which each preemption's save kept. It is not multiplied by GPUs.",
          "fieldConfig": {
            "defaults": {
              "color": {
                "fixedColor": "green",
                "mode": "fixed"
              },
              "unit": "s"
            }
          },
          "gridPos": {
            "h": 7,
            "true": 1,
            "w": 6,
            "x": 0
          },
          "id": 2,
          "targets": [
            {
              "expr": "sum(increase(hyperpod_graceful_kept_seconds_total{namespace=~\"$namespace\"}[$__range]))",
              "instant": true,
              "refId": "A"
            }
          ],
          "title": "Training time kept",
          "type": "stat"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "description": "One counts as saved only if we saw every rank finish the checkpoint.",
          "fieldConfig": {
            "defaults": {
              "color": {
                "mode": "palette-classic"
              },
              "decimals": 0,
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 1,
            "w": 6,
            "x": 6
          },
          "id": 3,
          "targets": [
            {
              "expr": "sum(increase(hyperpod_graceful_preemptions_total{namespace=~\"$namespace\", checkpoint=\"true\"}[$__range]))",
              "instant": true,
              "legendFormat": "saved",
              "refId": "A"
            },
            {
              "expr": "sum(increase(hyperpod_graceful_preemptions_total{namespace=~\"$namespace\", checkpoint=\"false\"}[$__range]))",
              "instant": true,
              "legendFormat": "no checkpoint seen",
              "refId": "B"
            }
          ],
          "title": "Preemptions",
          "type": "stat"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "color": {
                "fixedColor": "green",
                "mode": "fixed"
              },
              "min": 0,
              "unit": "s"
            }
          },
          "gridPos": {
            "h": 7,
            "true": 1,
            "w": 12,
            "x": 12
          },
          "id": 4,
          "options": {
            "displayMode": "basic",
            "orientation": "horizontal"
          },
          "targets": [
            {
              "expr": "sort_desc(sum by (namespace) (increase(hyperpod_graceful_kept_seconds_total{namespace=~\"$namespace\"}[$__range])))",
              "instant": true,
              "legendFormat": "{{namespace}}",
              "refId": "A"
            }
          ],
          "title": "Training time kept, by namespace",
          "type": "bargauge"
        },
        {
          "gridPos": {
            "h": 1,
            "true": 8,
            "w": 24,
            "x": 0
          },
          "id": 5,
          "title": "Which jobs are unprotected?",
          "type": "row"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "description": "`hyperpod-graceful status -A` names the jobs, and `status JOB` says why.",
          "fieldConfig": {
            "defaults": {
              "color": {
                "mode": "palette-classic"
              },
              "decimals": 0,
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 9,
            "w": 12,
            "x": 0
          },
          "id": 6,
          "targets": [
            {
              "expr": "sum by (namespace) (hyperpod_graceful_unprotected_jobs{namespace=~\"$namespace\"})",
              "legendFormat": "{{namespace}}",
              "refId": "A"
            }
          ],
          "title": "Running jobs that a preemption would set back",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "color": {
                "mode": "palette-classic"
              },
              "decimals": 0,
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 9,
            "w": 12,
            "x": 12
          },
          "id": 7,
          "options": {
            "displayMode": "basic",
            "orientation": "horizontal"
          },
          "targets": [
            {
              "expr": "sort_desc(sum by (namespace) (increase(hyperpod_graceful_preemptions_total{namespace=~\"$namespace\", checkpoint=\"false\"}[$__range])))",
              "instant": true,
              "legendFormat": "{{namespace}}",
              "refId": "A"
            }
          ],
          "title": "Preemptions with no checkpoint, by namespace",
          "type": "bargauge"
        },
        {
          "gridPos": {
            "h": 1,
            "true": 16,
            "w": 24,
            "x": 0
          },
          "id": 8,
          "title": "Where do GPUs sit idle?",
          "type": "row"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "description": "Held means that the job has finished and its pods are still there.",
          "fieldConfig": {
            "defaults": {
              "custom": {
                "fillOpacity": 60,
                "stacking": {
                  "mode": "normal"
                }
              },
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 17,
            "w": 12,
            "x": 0
          },
          "id": 9,
          "interval": "5m",
          "targets": [
            {
              "expr": "sum by (phase) (rate(hyperpod_graceful_gpu_seconds_total{namespace=~\"$namespace\"}[$__rate_interval]))",
              "legendFormat": "{{phase}}",
              "refId": "A"
            }
          ],
          "title": "GPUs by phase",
          "type": "timeseries"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "color": {
                "fixedColor": "orange",
                "mode": "fixed"
              },
              "decimals": 1,
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 17,
            "w": 8,
            "x": 12
          },
          "id": 10,
          "options": {
            "displayMode": "basic",
            "orientation": "horizontal"
          },
          "targets": [
            {
              "expr": "sort_desc(topk(10, sum by (namespace, phase) (increase(hyperpod_graceful_gpu_seconds_total{namespace=~\"$namespace\", phase!=\"training\"}[$__range])) / 3600))",
              "instant": true,
              "legendFormat": "{{namespace}}: {{phase}}",
              "refId": "A"
            }
          ],
          "title": "GPU-hours not spent training",
          "type": "bargauge"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "description": "Deleted under `release-after`, to give their GPUs back.",
          "fieldConfig": {
            "defaults": {
              "color": {
                "mode": "palette-classic"
              },
              "decimals": 0,
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 17,
            "w": 4,
            "x": 20
          },
          "id": 11,
          "targets": [
            {
              "expr": "sum(increase(hyperpod_graceful_released_jobs_total{namespace=~\"$namespace\"}[$__range]))",
              "instant": true,
              "refId": "A"
            }
          ],
          "title": "Jobs released",
          "type": "stat"
        },
        {
          "gridPos": {
            "h": 1,
            "true": 24,
            "w": 24,
            "x": 0
          },
          "id": 12,
          "title": "Is the operator well? (all namespaces)",
          "type": "row"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "noValue": "0",
              "thresholds": {
                "mode": "absolute",
                "steps": [
                  {
                    "color": "red",
                    "value": null
                  },
                  {
                    "color": "green",
                    "value": 1
                  }
                ]
              }
            }
          },
          "gridPos": {
            "h": 7,
            "true": 25,
            "w": 4,
            "x": 0
          },
          "id": 13,
          "targets": [
            {
              "expr": "count(hyperpod_graceful_injections_total)",
              "instant": true,
              "refId": "A"
            }
          ],
          "title": "Replicas scraped",
          "type": "stat"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "thresholds": {
                "mode": "absolute",
                "steps": [
                  {
                    "color": "red",
                    "value": null
                  },
                  {
                    "color": "green",
                    "value": 604800
                  }
                ]
              },
              "unit": "s"
            }
          },
          "gridPos": {
            "h": 7,
            "true": 25,
            "w": 4,
            "x": 4
          },
          "id": 14,
          "targets": [
            {
              "expr": "min(hyperpod_graceful_certificate_expiry_timestamp_seconds) - time()",
              "instant": true,
              "refId": "A"
            }
          ],
          "title": "Certificate time left",
          "type": "stat"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "color": {
                "mode": "palette-classic"
              },
              "decimals": 0,
              "min": 0
            }
          },
          "gridPos": {
            "h": 7,
            "true": 25,
            "w": 8,
            "x": 8
          },
          "id": 15,
          "options": {
            "displayMode": "basic",
            "orientation": "horizontal"
          },
          "targets": [
            {
              "expr": "sum(increase(hyperpod_graceful_injections_total[$__range]))",
              "instant": true,
              "legendFormat": "injected",
              "refId": "A"
            },
            {
              "expr": "sum(increase(hyperpod_graceful_missed_pods_total[$__range]))",
              "instant": true,
              "legendFormat": "missed",
              "refId": "B"
            },
            {
              "expr": "sum by (reason) (increase(hyperpod_graceful_skips_total[$__range]))",
              "instant": true,
              "legendFormat": "skipped: {{reason}}",
              "refId": "C"
            }
          ],
          "title": "Pods",
          "type": "bargauge"
        },
        {
          "datasource": {
            "type": "prometheus",
            "uid": "${datasource}"
          },
          "fieldConfig": {
            "defaults": {
              "custom": {
                "showPoints": "always"
              },
              "min": 0,
              "unit": "s"
            }
          },
          "gridPos": {
            "h": 7,
            "true": 25,
            "w": 8,
            "x": 16
          },
          "id": 16,
          "targets": [
            {
              "expr": "histogram_quantile(0.99, sum by (le) (rate(hyperpod_graceful_admission_seconds_bucket[$__rate_interval])))",
              "legendFormat": "p99",
              "refId": "A"
            }
          ],
          "title": "Time to admit a pod, 99th percentile",
          "type": "timeseries"
        }
      ],
      "refresh": "5m",
      "schemaVersion": 39,
      "tags": [
        "hyperpod",
        "training"
      ],
      "templating": {
        "list": [
          {
            "label": "Prometheus",
            "name": "datasource",
            "query": "prometheus",
            "type": "datasource"
          },
          {
            "allValue": ".*",
            "current": {
              "text": "All",
              "value": "$__all"
            },
            "datasource": {
              "type": "prometheus",
              "uid": "${datasource}"
            },
            "includeAll": true,
            "label": "Namespace",
            "multi": true,
            "name": "namespace",
            "query": "label_values(hyperpod_graceful_gpu_seconds_total, namespace)",
            "refresh": 2,
            "type": "query"
          }
        ]
      },
      "time": {
        "from": "now-7d",
        "to": "now"
      },
      "title": "HyperPod Graceful",
      "uid": "hyperpod-graceful"
    }
---
# Source: hyperpod-graceful/templates/crd.yaml
# Helm installs nothing from crds/ on an upgrade, so this is a template. docs/reports.md explains the fields.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: jobreports.hyperpod-graceful.io
  labels:
    app.kubernetes.io/name: hyperpod-graceful
    app.kubernetes.io/instance: hyperpod-graceful
    app.kubernetes.io/version: "0.2.0"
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
        - {name: Verdict, type: string, jsonPath: .status.verdict}
        - {name: Protected, type: boolean, jsonPath: .status.protection.protected}
        - {name: Attempts, type: integer, jsonPath: .status.attemptCount}
        - {name: Checkpoint, type: integer, jsonPath: .status.lastStep}
        - {name: Failure, type: string, jsonPath: .status.firstFailure.summary}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What became of one HyperPodPyTorchJob. Times are seconds since the epoch.
          type: object
          properties:
            spec:
              type: object
              required: [job, uid]
              properties:
                job: &text {type: string}
                uid: *text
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
    app.kubernetes.io/version: "0.2.0"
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
    verbs: [get, list, watch, delete]
  - apiGroups: [hyperpod-graceful.io]
    resources: [jobreports]
    verbs: [create, get, list, update, delete]
  # To notice the CRD if it is installed after us.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [hyperpodpytorchjobs.sagemaker.amazonaws.com]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, update]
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
    resourceNames: [hyperpod-graceful-issued]
    verbs: [get]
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
        app.kubernetes.io/version: 0.2.0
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
              value: "{\"certManager\":true,\"certificateLifetime\":\"720h\",\"certificateSecret\":\"hyperpod-graceful-issued\",\"defaults\":{\"checkpoint\":\"auto\",\"container\":\"trainer\",\"drain-signal\":\"SIGUSR1\",\"drain-timeout\":\"5m\",\"enabled\":true,\"gang\":true},\"injecting\":true,\"maxDrainTimeout\":\"1h\",\"name\":\"hyperpod-graceful\",\"namespace\":\"hyperpod-graceful\",\"namespaceSelector\":{\"matchExpressions\":[{\"key\":\"kubernetes.io/metadata.name\",\"operator\":\"NotIn\",\"values\":[\"aws-hyperpod\",\"kube-system\",\"hyperpod-graceful\"]},{\"key\":\"tier\",\"operator\":\"Exists\"}],\"matchLabels\":{\"team\":\"research\"}},\"nodeHealth\":false,\"release\":true,\"reports\":{\"enabled\":true,\"logText\":false,\"maxPerNamespace\":50,\"retention\":\"24h\"},\"sidecar\":{\"image\":\"example.com/graceful:7\",\"port\":17171,\"pull_policy\":\"Always\",\"pull_secrets\":[\"sidecar-pull\"],\"resources\":{\"limits\":{\"cpu\":\"200m\",\"memory\":\"96Mi\"},\"requests\":{\"cpu\":\"200m\",\"memory\":\"96Mi\"}}},\"timeoutSeconds\":5}"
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
    app.kubernetes.io/version: "0.2.0"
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
    app.kubernetes.io/version: "0.2.0"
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
  # Called again if a later webhook or a LimitRange changes an injected pod, so that the pod can still start.
  - name: repair.hyperpod-graceful.internal
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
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
      - key: tier
        operator: Exists
      matchLabels:
        team: research
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    objectSelector:
      matchExpressions:
        - {key: hyperpod-graceful/injected, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # Only warns. It never refuses a job, and changes none but the dry run of `doctor`.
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
    app.kubernetes.io/version: "0.2.0"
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
        - alert: HyperPodGracefulSidecarCannotStart
          expr: sum(increase(hyperpod_graceful_skips_total{reason="sidecar-cannot-start"}[15m])) > 0
          labels: {severity: warning}
          annotations: {summary: A job's pods run as stock because our sidecar could not start. See the job's Events.}
        - alert: HyperPodGracefulIdleGPUs
          expr: sum by (namespace, phase) (rate(hyperpod_graceful_gpu_seconds_total{phase=~"held|crash-looping"}[15m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations: {summary: Finished or crash-looping jobs hold GPUs. See `hyperpod-graceful status` in this namespace.}
        - alert: HyperPodGracefulUnprotectedJobs
          expr: sum by (namespace) (hyperpod_graceful_unprotected_jobs) > 0
          for: 30m
          labels: {severity: info}
          annotations: {summary: A preemption would lose these jobs' work. See `hyperpod-graceful status` in this namespace.}
        - alert: HyperPodGracefulPreemptedWithoutCheckpoint
          expr: sum by (namespace) (increase(hyperpod_graceful_preemptions_total{checkpoint="false"}[1h])) > 0
          labels: {severity: info}
          annotations: {summary: A job was preempted and we saw no checkpoint. See `hyperpod-graceful status` in this namespace.}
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
    app.kubernetes.io/version: "0.2.0"
    release: prometheus
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hyperpod-graceful
      app.kubernetes.io/instance: hyperpod-graceful
  endpoints:
    - port: metrics
      # Without this, a job's `namespace` label would be replaced by the operator's own.
      honorLabels: true
