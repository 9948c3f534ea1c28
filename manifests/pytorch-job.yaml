# A PyTorchJob of two pods. Set the image to one of yours with PyTorch in it.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/gang: "true"
spec:
  nprocPerNode: "1"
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
                - --no-python
                - python
                - -c
                - |
                  import torch, torch.distributed as dist
                  dist.init_process_group("gloo")
                  total = torch.ones(1)
                  dist.all_reduce(total)
                  print(f"rank {dist.get_rank()} counts {total.item():.0f} ranks", flush=True)
                  dist.destroy_process_group()
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
