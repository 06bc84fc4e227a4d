#!/bin/sh
# Usage: node.sh DIRECTORY ADDRESS. Runs a one-node Kubernetes until its standard input closes, and leaves nothing behind.
# DIRECTORY holds the configuration that kubernetes.ts writes.
set -eu
cd "$1"

if [ $$ != 1 ]; then
  # Kubernetes takes over the cgroups that it sees, so it gets a new one in each hierarchy as its root.
  name=$(basename "$1")
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    groups=/sys/fs/cgroup/$name
  else
    groups=$(sed -E "s,^0::,0:unified:,; s,^[0-9]+:(name=)?([^:]*):(.*),/sys/fs/cgroup/\2\3/$name," /proc/self/cgroup)
  fi
  trap '' HUP INT TERM
  trap 'find $groups -depth -type d -delete; rm -rf "$1"' EXIT
  (
    for group in $groups; do
      mkdir "$group"
      case $group in */cpuset/*) cp "$group/../cpuset.cpus" "$group/../cpuset.mems" "$group" ;; esac
      echo 0 > "$group/cgroup.procs"
    done
    exec env --default-signal unshare --net --mount --pid --cgroup --uts --ipc --fork --mount-proc sh "$0" "$@"
  )
  exit
fi

if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mount -t sysfs sysfs /sys
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/init
  echo 0 > /sys/fs/cgroup/init/cgroup.procs
  sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers > /sys/fs/cgroup/cgroup.subtree_control
else
  umount --recursive /sys/fs/cgroup
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controllers in $(cut -d: -f2 /proc/self/cgroup); do
    mount --mkdir -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}"
  done
fi

# The kubelet insists on these values, which hold for the whole machine. It is shown plain files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p .)
  echo "${setting#*=}" > "$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
mkdir lib
mount --bind lib /var/lib
mount -t tmpfs tmpfs /var/log
mount -t tmpfs tmpfs /run
mount --make-rshared /

ip link set lo up
ip link add pods up type bridge
ip address add "$2/24" dev pods
echo 1 > /proc/sys/net/ipv4/ip_forward

start() { "$@" > "$1.log" 2>&1 < /dev/null & }
start containerd --config containerd.toml
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$2" --cert-dir . \
  --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
  --service-cluster-ip-range "$SERVICES" --kubelet-preferred-address-types Hostname \
  --service-account-issuer test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
echo started

# Once the API server answers.
read -r _
start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
  --flex-volume-plugin-dir /run/volume-plugins --root-ca-file apiserver.crt
start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
start kubelet --kubeconfig kubeconfig --config kubelet.json --hostname-override localhost --node-ip "$2"
# Zero leaves the machine's connection tracking as it is.
start kube-proxy --kubeconfig kubeconfig --hostname-override localhost --proxy-mode nftables --masquerade-all \
  --oom-score-adj 0 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
read -r _ || true
