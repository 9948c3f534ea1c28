# Two nodes that save together when either is preempted, and resume, with no change to the script.
# Set the image to one with hyperpodrun and a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that all pods share.
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: preemptible
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  nprocPerNode: "8"
  runPolicy:
    cleanPodPolicy: All
    jobMaxRetryCount: 10
  replicaSpecs:
    - name: workers
      replicas: 2
      template:
        spec:
          containers:
            - name: trainer
              image: your-training-image
              command: [bash, -c]
              args:
                - >-
                  hyperpodrun --nnodes=2 --nproc_per_node=8 /app/with_transformers.py /data/preemptible 100000
                  2>&1 | tee -a "/data/$HOSTNAME.log"
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: your-shared-volume}
