# Two nodes that checkpoint together when either is preempted, and resume.
# Set the image to one with hyperpodrun and your script in it (examples/preemption/ddp.py is one), and the claim.
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: preemptible
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/drain-timeout: 5m
    hyperpod-graceful/gang: "true"
spec:
  nprocPerNode: "8"
  runPolicy:
    cleanPodPolicy: All
    jobMaxRetryCount: 10
  replicaSpecs:
    - name: workers
      replicas: 2
      spares: 1
      template:
        spec:
          containers:
            - name: trainer
              image: your-training-image
              command: [bash, -c]
              args:
                - >-
                  hyperpodrun --nnodes=2 --nproc_per_node=8 /app/ddp.py /data/preemptible 100000
                  2>&1 | tee -a "/data/$HOSTNAME.log"
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: your-shared-volume}
