# A TrainJob of two pods. Set the image to one of yours with PyTorch in it.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/gang: "true"
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    numNodes: 2
    numProcPerNode: 1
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
