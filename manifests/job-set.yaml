# A JobSet of two nodes that save together when either is preempted, and resume.
# Set the image to one with a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that all pods share.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  replicatedJobs:
    - name: workers
      template:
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
              containers:
                - name: trainer
                  image: your-training-image
                  command:
                    - torchrun
                    - --nnodes=2
                    - --nproc_per_node=8
                    - --node_rank=$(JOB_COMPLETION_INDEX)
                    - --master_addr=example-workers-0-0.example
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
