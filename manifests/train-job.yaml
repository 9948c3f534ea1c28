# A TrainJob of two nodes that save together when either is preempted, and resume.
# Set the image to one with a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that all pods share.
# The volume and the retry rule are in a runtime, because each release of Kubeflow Trainer has another
# field with which a TrainJob could add them.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: example
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # A drained pod exits with 143, and this rule keeps that from spending a retry.
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [143]}
              template:
                spec:
                  restartPolicy: Never
                  containers:
                    - name: node
                      image: your-training-image
                      volumeMounts:
                        - {name: data, mountPath: /data}
                  volumes:
                    - name: data
                      persistentVolumeClaim: {claimName: your-shared-volume}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: example
  trainer:
    numNodes: 2
    numProcPerNode: 8
    command: [torchrun, /app/with_transformers.py, /data/example, "100000"]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
