# One group for each shape that an injection can take.
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: hooks
spec:
  nprocPerNode: "1"
  replicaSpecs:
  - name: command-and-hook
    template:
      spec:
        imagePullSecrets:
        - name: registry
        securityContext:
          runAsUser: 0
        containers:
        - name: trainer
          image: example.com/trainer:1
          command: [hyperpodrun, --server-port=8081, train.py]
          lifecycle:
            preStop:
              exec:
                command: [/app/flush.sh]
  - name: exec-hook
    template:
      metadata:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          env:
          - name: PYTHONPATH
            value: /app  # our own modules
          lifecycle:
            preStop:
              exec:
                command:
                - /app/flush.sh
  - name: sleep-hook
    template:
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          imagePullPolicy: Always
          securityContext:
            runAsUser: 0
          envFrom:
          - configMapRef:
              name: paths
          env:
          - name: PYTHONPATH
            valueFrom:
              configMapKeyRef: {name: paths, key: python}
          lifecycle:
            preStop:
              sleep:
                seconds: 5
  - name: http-hook
    template:
      spec:
        initContainers:
        - name: download
          image: example.com/download:1
        containers:
        - name: trainer
          image: example.com/trainer:1
          env: []
          lifecycle:
            preStop:
              httpGet: {path: /flush, port: 9000}
