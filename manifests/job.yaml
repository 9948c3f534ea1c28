# A plain Job on one node, which saves when it is preempted, and resumes.
# Set the image to one with a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that outlives the node.
apiVersion: batch/v1
kind: Job
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  # A drained pod exits with 143, and this rule keeps that from spending a retry.
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [143]}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-training-image
          command:
            - torchrun
            - --standalone
            - --nproc_per_node=8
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
