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
                - /bin/sh
                - -c
                - '[ -r "$0" ] && . "$0"; echo "[hyperpod-graceful] the patch was not delivered; running as stock" >&2; exec "$@"'
                - /hyperpod-graceful/patch/launch.sh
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
                  value: default/quickstart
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
            eks.amazonaws.com/skip-containers: hyperpod-graceful
