{{- if (include "graceful.features" . | fromYaml).reports.enabled }}
# Helm installs nothing from crds/ on an upgrade, so this is a template. docs/reference/reports.md explains the fields.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: jobreports.hyperpod-graceful.io
  labels:
    {{- include "graceful.labels" . | nindent 4 }}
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
{{- end }}
