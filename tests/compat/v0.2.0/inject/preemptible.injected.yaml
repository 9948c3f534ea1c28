# Two nodes that save together when either is preempted, and resume, with no change to the script.
# Set the image to one with hyperpodrun and a Transformers or Lightning script in it, such as
# examples/preemption/with_transformers.py. Set the claim to a volume that all pods share.
apiVersion: sagemaker.amazonaws.com/v1
kind: HyperPodPyTorchJob
metadata:
  name: preemptible
  annotations:
    hyperpod-graceful/enabled: "true"
    hyperpod-graceful/checkpoint: auto
spec:
  nprocPerNode: "8"
  runPolicy:
    cleanPodPolicy: All
    jobMaxRetryCount: 10
  replicaSpecs:
    - name: workers
      replicas: 2
      template:
        spec:
          containers:
            - name: trainer
              image: your-training-image
              command: ["/bin/sh", "-c", "[ -r \"$0\" ] && . \"$0\"; echo \"[hyperpod-graceful] the patch was not delivered; running as stock\" >&2; exec \"$@\"", "/hyperpod-graceful/patch/launch.sh", bash, -c]
              args:
                - >-
                  hyperpodrun --nnodes=2 --nproc_per_node=8 /app/with_transformers.py /data/preemptible 100000
                  2>&1 | tee -a "/data/$HOSTNAME.log"
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: data, mountPath: /data}
                - name: hyperpod-graceful
                  mountPath: /hyperpod-graceful
              env:
                - name: HYPERPOD_GRACEFUL_STATE
                  value: /hyperpod-graceful/state
                - name: HYPERPOD_GRACEFUL_DRAIN_TIMEOUT
                  value: "300"
                - name: HYPERPOD_GRACEFUL_DRAIN_SIGNAL
                  value: SIGTERM
                - name: HYPERPOD_GRACEFUL_GANG
                  value: "true"
                - name: HYPERPOD_GRACEFUL_RECORD
                  value: /dev/termination-log
                - name: HYPERPOD_GRACEFUL_CHECKPOINT
                  value: auto
                - name: HYPERPOD_GRACEFUL_RUN_ID
                  value: default/preemptible
                - name: HYPERPOD_GRACEFUL_POD
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.name
              terminationMessagePolicy: FallbackToLogsOnError
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: your-shared-volume}
            - name: hyperpod-graceful
              emptyDir:
                medium: Memory
          terminationGracePeriodSeconds: 305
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
        metadata:
          labels:
            hyperpod-graceful/injected: "true"
          annotations:
            kubectl.kubernetes.io/default-container: trainer
            eks.amazonaws.com/skip-containers: hyperpod-graceful
