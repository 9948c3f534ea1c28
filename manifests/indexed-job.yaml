# An indexed Job of two pods. Set the image to one of yours with PyTorch in it.
apiVersion: batch/v1
kind: Job
metadata:
  name: example
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/gang: "true"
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
            - --nproc_per_node=1
            - --node_rank=$(JOB_COMPLETION_INDEX)
            - --master_addr=example-0.example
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
