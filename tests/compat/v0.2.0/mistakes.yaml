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
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: agent-unreachable}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, --server-host=127.0.0.1, train.py]
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: checkpoint-no-volume
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto}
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
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: checkpoint-folder-not-shared
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py, --output_dir=/out]
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: checkpoint-in-process
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, --inprocess-restart, train.py]
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: checkpoint-model-only
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py, --save_only_model]
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: checkpoint-deepspeed-resize
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto}
spec:
  elasticPolicy: {minReplicas: 1, maxReplicas: 2}
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py, --deepspeed=zero.json]
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: checkpoint-not-enabled
  annotations: {hyperpod-graceful/enabled: 'false', hyperpod-graceful/checkpoint: auto}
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
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: drain-shorter-than-resize
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto,
    hyperpod-graceful/drain-timeout: 1m}
spec:
  elasticPolicy: {minReplicas: 1, maxReplicas: 2, gracefulShutdownTimeoutInSeconds: 600}
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: drain-outlasts-scale-down
  annotations: {hyperpod-graceful/enabled: 'true', hyperpod-graceful/checkpoint: auto,
    hyperpod-graceful/drain-timeout: 5m}
spec:
  elasticPolicy: {minReplicas: 1, maxReplicas: 2, faultyScaleDownTimeoutInSeconds: 30}
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
          volumeMounts:
          - {name: fsx, mountPath: /fsx}
        volumes:
        - name: fsx
          persistentVolumeClaim: {claimName: fsx}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: name-too-long-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxx}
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
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: reserved-variable}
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
          env:
          - {name: JOB_NAME, value: llama}
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: reserved-label}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      metadata:
        labels: {HPJob: another}
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: spares-without-queue}
spec:
  replicaSpecs:
  - name: pods
    replicas: 2
    spares: 1
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: no-queue, namespace: hyperpod-ns-team}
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
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: restart-policy}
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
        restartPolicy: Never
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: bad-nproc-per-node}
spec:
  nprocPerNode: many
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
---
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata: {name: bad-clean-pod-policy}
spec:
  runPolicy: {cleanPodPolicy: Running}
  replicaSpecs:
  - name: pods
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --nproc_per_node=4, train.py]
