#!/usr/bin/env bash
# Inside fresh namespaces, starts a one-node Kubernetes cluster and runs "$@" beside it. local.py calls it.
# Takes STATE (an empty folder), STORE (containerd's images), CNI_BIN, CONTROLLERS and IMAGE_ARCHIVES.
set -euo pipefail
node_ip=10.244.0.1 api_ip=10.96.0.1
export KUBECONFIG=$STATE/kubeconfig

daemon() { setsid "$@" >>"$STATE/$1.log" 2>&1 </dev/null & }

await() {
  local deadline=$((SECONDS + 90))
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      echo "the test cluster gave up waiting for: $*" >&2
      tail -n 5 "$STATE"/*.log >&2
      exit 1
    fi
    sleep 0.2
  done
}

private_files() {
  mount --make-rshared /
  mount -t tmpfs none /run
  # The kubelet and CNI have fixed paths here. An overlay keeps even their folders off the machine.
  for top in /var/lib /var/log; do
    mkdir -p "/run/overlay$top"/{upper,work}
    mount -t overlay none -o "lowerdir=$top,upperdir=/run/overlay$top/upper,workdir=/run/overlay$top/work" $top
  done
  for folder in /var/lib/kubelet /var/log/pods; do
    mkdir -p $folder "$STATE$folder"
    mount --bind "$STATE$folder" $folder
  done
  mount -t sysfs none /sys
  mount -t tmpfs none /sys/fs/cgroup
  for controller in $CONTROLLERS; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" none "/sys/fs/cgroup/$controller"
  done
  # These are machine-wide, and the kubelet insists on its values. It gets copies that already hold them.
  while read -r setting value; do
    [ -e "/proc/sys/$setting" ] || continue
    echo "$value" >"/run/${setting##*/}"
    mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
  done <<'END'
vm/overcommit_memory 1
vm/panic_on_oom 0
kernel/panic 10
kernel/panic_on_oops 1
kernel/keys/root_maxkeys 1000000
kernel/keys/root_maxbytes 25000000
END
}

# There is no route out. The bridge's MAC is fixed, or it would change as pods come and go.
private_network() {
  busybox hostname node1
  busybox ip link add cni0 type bridge
  busybox ip link set cni0 address 02:00:00:00:00:01 up
  busybox ip addr add $node_ip/24 dev cni0
  busybox ip addr add $api_ip/32 dev lo
  busybox ip link set lo up
}

# Comes back when it is killed, as a static pod would.
api_server() {
  # Aggregator routing sends webhook calls to endpoints, which spares us kube-proxy.
  while :; do
    daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address $node_ip \
      --service-cluster-ip-range 10.96.0.0/24 --enable-aggregator-routing --allow-privileged \
      --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
      --token-auth-file tokens.csv --authorization-mode RBAC --kubelet-preferred-address-types InternalIP \
      --service-account-key-file pki/sa.pub --service-account-signing-key-file pki/sa.key \
      --service-account-issuer https://kubernetes.default.svc
    echo $! >/run/kube-apiserver.pid
    wait $! || true
  done 2>/dev/null
}

control_plane() {
  local token
  token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
  kubeadm init phase certs all --cert-dir "$STATE/pki" --kubernetes-version "$(kubeadm version -o short)" \
    --apiserver-advertise-address $node_ip --service-cidr 10.96.0.0/24 >kubeadm.log 2>&1
  echo "$token,admin,1,system:masters" >tokens.csv
  (umask 077 && cat >"$KUBECONFIG") <<END
apiVersion: v1
kind: Config
current-context: sandbox
clusters: [{name: sandbox, cluster: {server: "https://$node_ip", certificate-authority: "$STATE/pki/ca.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: sandbox, context: {cluster: sandbox, user: admin}}]
END
  daemon etcd --data-dir /run/etcd
  (trap '' INT && api_server) &
  await kubectl get --raw /readyz
  daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --kube-api-qps 200 \
    --kube-api-burst 200 --service-account-private-key-file pki/sa.key --root-ca-file pki/ca.crt \
    --flex-volume-plugin-dir "$STATE/volume-plugins"
  daemon kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false
  cat >Corefile <<END
cluster.local {
  bind $node_ip
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG sandbox
  }
}
END
  daemon coredns -conf Corefile
}

container_runtime() {
  mkdir cni
  cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "$api_ip/32"}]}}]}
END
  cat >containerd.toml <<END
version = 2
root = "$STORE"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$CNI_BIN", conf_dir = "$STATE/cni" }
END
  # First without CRI: drop the last run's containers, and import the images that have changed.
  sed 's/opt"]/opt", "io.containerd.grpc.v1.cri"]/' containerd.toml >housekeeping.toml
  daemon containerd -c housekeeping.toml
  local housekeeping=$! archive stamp
  await ctr version
  ctr -n k8s.io containers list -q | xargs -r ctr -n k8s.io containers remove
  while read -r archive; do
    stamp=$STORE/$(basename "$(dirname "$archive")").imported
    [ "$stamp" -nt "$archive" ] || { ctr -n k8s.io images import "$archive" >/dev/null && touch "$stamp"; }
  done <<<"$IMAGE_ARCHIVES"
  kill $housekeeping && wait $housekeeping
  daemon containerd -c containerd.toml
  await ctr version
}

worker_node() {
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
clusterDNS: [$node_ip]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: $STATE/volume-plugins
failSwapOn: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
featureGates: {KubeletInUserNamespace: true}
END
  daemon kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip $node_ip
  await kubectl wait --for condition=Ready node/node1 --timeout 1s
  await kubectl get serviceaccount default
}

private_files
private_network
cd "$STATE"
control_plane
container_runtime
worker_node
cd "$OLDPWD"
# This shell stays PID 1, to reap. When it exits, the kernel ends everything else.
trap : INT
"$@"
