# The smallest job that shows a clean ending. Set the image to one of yours with hyperpodrun in it.
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: quickstart
  annotations:
    hyperpod-graceful/enabled: "true"
spec:
  nprocPerNode: "2"
  replicaSpecs:
    - name: workers
      replicas: 1
      template:
        spec:
          containers:
            - name: trainer
              image: your-training-image
              command:
                - hyperpodrun
                - --nproc_per_node=2
                - --server-log-level=warning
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
