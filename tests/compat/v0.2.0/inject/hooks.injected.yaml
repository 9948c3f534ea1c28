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
          command: ["/bin/sh", "-c", "[ -r \"$0\" ] && . \"$0\"; echo \"[hyperpod-graceful] the patch was not delivered; running as stock\" >&2; exec \"$@\"", "/hyperpod-graceful/patch/launch.sh", hyperpodrun, --server-port=8081, train.py]
          lifecycle:
            preStop:
              exec:
                command: [/app/flush.sh]
          env:
          - name: HYPERPOD_GRACEFUL_STATE
            value: /hyperpod-graceful/state
          - name: HYPERPOD_GRACEFUL_DRAIN_TIMEOUT
            value: "25"
          - name: HYPERPOD_GRACEFUL_DRAIN_SIGNAL
            value: SIGTERM
          - name: HYPERPOD_GRACEFUL_GANG
            value: "false"
          - name: HYPERPOD_GRACEFUL_RECORD
            value: /dev/termination-log
          - name: HYPERPOD_GRACEFUL_CHECKPOINT
            value: "off"
          - name: HYPERPOD_GRACEFUL_RUN_ID
            value: default/hooks
          - name: HYPERPOD_GRACEFUL_POD
            valueFrom:
              fieldRef:
                fieldPath: metadata.name
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
        initContainers:
        - name: hyperpod-graceful
          image: hyperpod-graceful:0.2.0
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          args:
          - sidecar
          env:
          - name: HYPERPOD_GRACEFUL_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: HYPERPOD_GRACEFUL_TOKEN
            valueFrom:
              fieldRef:
                fieldPath: metadata.uid
          - name: HYPERPOD_GRACEFUL_TRAINER
            value: trainer
          - name: HYPERPOD_GRACEFUL_AGENT_PORT
            value: "8081"
          - name: HYPERPOD_GRACEFUL_DRAIN_AFTER
            value: never
          - name: HYPERPOD_GRACEFUL_PORT
            value: "17070"
          lifecycle:
            postStart:
              exec:
                command:
                - hyperpod-graceful-deliver
                - /hyperpod-graceful
            preStop:
              exec:
                command:
                - touch
                - /hyperpod-graceful/state/pod-going
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
            runAsUser: 65532
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 100m
              memory: 64Mi
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
          - name: hyperpod-graceful
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: hyperpod-graceful
          emptyDir:
            medium: Memory
      metadata:
        labels:
          hyperpod-graceful/injected: "true"
        annotations:
          kubectl.kubernetes.io/default-container: trainer
          eks.amazonaws.com/skip-containers: hyperpod-graceful
  - name: exec-hook
    template:
      metadata:
        labels:
          hyperpod-graceful/injected: "true"
        annotations:
          kubectl.kubernetes.io/default-container: trainer
          eks.amazonaws.com/skip-containers: hyperpod-graceful
      spec:
        containers:
        - name: trainer
          image: example.com/trainer:1
          env:
          - name: PYTHONPATH
            value: "/hyperpod-graceful/patch/boot:/app"  # our own modules
          - name: HYPERPOD_GRACEFUL_STATE
            value: /hyperpod-graceful/state
          - name: HYPERPOD_GRACEFUL_DRAIN_TIMEOUT
            value: "25"
          - name: HYPERPOD_GRACEFUL_DRAIN_SIGNAL
            value: SIGTERM
          - name: HYPERPOD_GRACEFUL_GANG
            value: "false"
          - name: HYPERPOD_GRACEFUL_RECORD
            value: /dev/termination-log
          - name: HYPERPOD_GRACEFUL_CHECKPOINT
            value: "off"
          - name: HYPERPOD_GRACEFUL_RUN_ID
            value: default/hooks
          - name: HYPERPOD_GRACEFUL_POD
            valueFrom:
              fieldRef:
                fieldPath: metadata.name
          lifecycle:
            preStop:
              exec:
                command:
                - /bin/sh
                - -c
                - '[ -r "$0" ] && . "$0"; exec "$@"'
                - /hyperpod-graceful/patch/prestop.sh
                - /app/flush.sh
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
        initContainers:
        - name: hyperpod-graceful
          image: hyperpod-graceful:0.2.0
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          args:
          - sidecar
          env:
          - name: HYPERPOD_GRACEFUL_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: HYPERPOD_GRACEFUL_TOKEN
            valueFrom:
              fieldRef:
                fieldPath: metadata.uid
          - name: HYPERPOD_GRACEFUL_TRAINER
            value: trainer
          - name: HYPERPOD_GRACEFUL_DRAIN_AFTER
            value: never
          - name: HYPERPOD_GRACEFUL_PORT
            value: "17070"
          lifecycle:
            postStart:
              exec:
                command:
                - hyperpod-graceful-deliver
                - /hyperpod-graceful
            preStop:
              exec:
                command:
                - touch
                - /hyperpod-graceful/state/pod-going
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 100m
              memory: 64Mi
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
          - name: hyperpod-graceful
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: hyperpod-graceful
          emptyDir:
            medium: Memory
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
            value: /hyperpod-graceful/patch/boot:/hyperpod-graceful/recorded-pythonpath
          - name: HYPERPOD_GRACEFUL_STATE
            value: /hyperpod-graceful/state
          - name: HYPERPOD_GRACEFUL_DRAIN_TIMEOUT
            value: "25"
          - name: HYPERPOD_GRACEFUL_DRAIN_SIGNAL
            value: SIGTERM
          - name: HYPERPOD_GRACEFUL_GANG
            value: "false"
          - name: HYPERPOD_GRACEFUL_RECORD
            value: /dev/termination-log
          - name: HYPERPOD_GRACEFUL_CHECKPOINT
            value: "off"
          - name: HYPERPOD_GRACEFUL_RUN_ID
            value: default/hooks
          - name: HYPERPOD_GRACEFUL_POD
            valueFrom:
              fieldRef:
                fieldPath: metadata.name
          lifecycle:
            preStop:
              exec:
                command:
                - /bin/sh
                - -c
                - '[ -r "$0" ] && . "$0"; exec "$@"'
                - /hyperpod-graceful/patch/prestop.sh
                - sleep
                - "5"
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
        initContainers:
        - name: hyperpod-graceful-env
          image: example.com/trainer:1
          imagePullPolicy: Always
          envFrom:
          - configMapRef:
              name: paths
          securityContext:
            runAsUser: 0
          command:
          - /bin/sh
          - -c
          - printf %s "$PYTHONPATH" >/hyperpod-graceful/recorded-pythonpath || true
          env:
          - name: PYTHONPATH
            valueFrom:
              configMapKeyRef:
                name: paths
                key: python
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 100m
              memory: 64Mi
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
          - name: hyperpod-graceful
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
        - name: hyperpod-graceful
          image: hyperpod-graceful:0.2.0
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          args:
          - sidecar
          env:
          - name: HYPERPOD_GRACEFUL_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: HYPERPOD_GRACEFUL_TOKEN
            valueFrom:
              fieldRef:
                fieldPath: metadata.uid
          - name: HYPERPOD_GRACEFUL_TRAINER
            value: trainer
          - name: HYPERPOD_GRACEFUL_DRAIN_AFTER
            value: never
          - name: HYPERPOD_GRACEFUL_PORT
            value: "17070"
          lifecycle:
            postStart:
              exec:
                command:
                - hyperpod-graceful-deliver
                - /hyperpod-graceful
            preStop:
              exec:
                command:
                - touch
                - /hyperpod-graceful/state/pod-going
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 100m
              memory: 64Mi
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
          - name: hyperpod-graceful
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: hyperpod-graceful
          emptyDir:
            medium: Memory
      metadata:
        labels:
          hyperpod-graceful/injected: "true"
        annotations:
          kubectl.kubernetes.io/default-container: trainer
          eks.amazonaws.com/skip-containers: hyperpod-graceful-env,hyperpod-graceful
  - name: http-hook
    template:
      spec:
        initContainers:
        - name: download
          image: example.com/download:1
        - name: hyperpod-graceful-env
          image: example.com/trainer:1
          command:
          - /bin/sh
          - -c
          - printf %s "$PYTHONPATH" >/hyperpod-graceful/recorded-pythonpath || true
          env: []
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 100m
              memory: 64Mi
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
          - name: hyperpod-graceful
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
        - name: hyperpod-graceful
          image: hyperpod-graceful:0.2.0
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          args:
          - sidecar
          env:
          - name: HYPERPOD_GRACEFUL_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: HYPERPOD_GRACEFUL_TOKEN
            valueFrom:
              fieldRef:
                fieldPath: metadata.uid
          - name: HYPERPOD_GRACEFUL_TRAINER
            value: trainer
          - name: HYPERPOD_GRACEFUL_DRAIN_AFTER
            value: "5"
          - name: HYPERPOD_GRACEFUL_PORT
            value: "17070"
          lifecycle:
            postStart:
              exec:
                command:
                - hyperpod-graceful-deliver
                - /hyperpod-graceful
            preStop:
              exec:
                command:
                - touch
                - /hyperpod-graceful/state/pod-going
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              cpu: 100m
              memory: 64Mi
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
          - name: hyperpod-graceful
            mountPath: /var/run/secrets/kubernetes.io/serviceaccount
            readOnly: true
          terminationMessagePolicy: FallbackToLogsOnError
        containers:
        - name: trainer
          image: example.com/trainer:1
          env: [{"name": "PYTHONPATH", "value": "/hyperpod-graceful/patch/boot:/hyperpod-graceful/recorded-pythonpath"}, {"name": "HYPERPOD_GRACEFUL_STATE", "value": "/hyperpod-graceful/state"}, {"name": "HYPERPOD_GRACEFUL_DRAIN_TIMEOUT", "value": "25"}, {"name": "HYPERPOD_GRACEFUL_DRAIN_SIGNAL", "value": "SIGTERM"}, {"name": "HYPERPOD_GRACEFUL_GANG", "value": "false"}, {"name": "HYPERPOD_GRACEFUL_RECORD", "value": "/dev/termination-log"}, {"name": "HYPERPOD_GRACEFUL_CHECKPOINT", "value": "off"}, {"name": "HYPERPOD_GRACEFUL_RUN_ID", "value": "default/hooks"}, {"name": "HYPERPOD_GRACEFUL_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
          lifecycle:
            preStop:
              httpGet: {path: /flush, port: 9000}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          - name: hyperpod-graceful
            mountPath: /hyperpod-graceful
        volumes:
        - name: hyperpod-graceful
          emptyDir:
            medium: Memory
      metadata:
        labels:
          hyperpod-graceful/injected: "true"
        annotations:
          kubectl.kubernetes.io/default-container: trainer
          eks.amazonaws.com/skip-containers: hyperpod-graceful-env,hyperpod-graceful
