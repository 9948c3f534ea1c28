# A PyTorchJob of two nodes that save together when either is preempted, and resume.
# Set the image to one with a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that all pods share.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: your-training-image
              command:
                - torchrun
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
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
