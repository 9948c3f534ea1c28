# One job for each finding code, named after it.
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: torchrun-launcher}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [torchrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: too-many-ranks}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=8, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: nnodes-range}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, '--nnodes=1:2', train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: bad-launch-option}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, '--nproc_per_node=${GPUS}', train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: unquoted-annotation
  annotations: {hyperpod-graceful/enabled: true}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: bare-python}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [python, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: single-process}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: idle-gpus}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=2, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: nproc-mismatch}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
  nprocPerNode: '2'
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: nnodes-mismatch}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, --nnodes=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: command-after-agent}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [sh, -c, hyperpodrun --nproc_per_node=4 train.py; touch done]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: shutdown-timeout-overridden}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, --shutdown-timeout=120, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: fault-deadline-too-short}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
  runPolicy: {faultDeadlineSeconds: 20}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: drain-without-gang
  annotations: {hyperpod-graceful/drain-timeout: 5m}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: drain-timeout-capped
  annotations: {hyperpod-graceful/drain-timeout: 3h}
spec:
  replicaSpecs:
  - name: pods
    replicas: 1
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: pods-keep-gpus}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
  runPolicy: {cleanPodPolicy: None}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: unknown-annotation
  annotations: {hyperpod-graceful/gnag: 'true'}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: bad-annotation
  annotations: {hyperpod-graceful/drain-signal: SIGHUP}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: annotation-as-label
  labels: {hyperpod-graceful/enabled: 'true'}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: unknown-container
  annotations: {hyperpod-graceful/container: nobody}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          resources:
            limits: {nvidia.com/gpu: 4}
