# An indexed Job of two nodes that save together when either is preempted, and resume.
# Set the image to one with a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that all pods share.
apiVersion: batch/v1
kind: Job
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A drained pod exits with 143, and this rule keeps that from spending a retry.
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [143]}
  template:
    spec:
      restartPolicy: Never
      subdomain: example
      containers:
        - name: trainer
          image: your-training-image
          command:
            - torchrun
            - --nnodes=2
            - --nproc_per_node=8
            - --node_rank=$(JOB_COMPLETION_INDEX)
            - --master_addr=example-0.example
            - /app/with_transformers.py
            - /data/example
            - "100000"
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: your-shared-volume}
---
# Gives the pods their names in DNS.
apiVersion: v1
kind: Service
metadata:
  name: example
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: example
