#!/bin/bash
# Process 1 of a node, in new mount, PID, UTS and IPC namespaces: runs containerd and the kubelet.
# Usage: node.sh NAME FOLDER CGROUP...
set -euo pipefail
name=$1 folder=$2
shift 2

# From here on, the given cgroups are the roots of all that the node can see.
if [ $# -gt 0 ]; then
    for cgroup; do
        echo 0 >"$cgroup/cgroup.procs"
    done
    exec unshare --cgroup bash "$0" "$name" "$folder"
fi

mount -t proc proc /proc
hostname "$name"

if grep -qv '^0::' /proc/self/cgroup; then
    mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        place=/sys/fs/cgroup/${controllers#name=}
        case $controllers in
            '') mount --mkdir -t cgroup2 cgroup2 "${place}unified" ;;
            name=*) mount --mkdir -t cgroup -o "none,$controllers" cgroup "$place" ;;
            *) mount --mkdir -t cgroup -o "$controllers" cgroup "$place" ;;
        esac
    done </proc/self/cgroup
else
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # A cgroup that has processes cannot pass controllers on.
    mkdir /sys/fs/cgroup/init
    echo 0 >/sys/fs/cgroup/init/cgroup.procs
fi

# The node gets a /run of its own, and keeps the lab's folder in it.
mount -t tmpfs lib /var/lib
mount -t tmpfs log /var/log
mount --mkdir --rbind /run/lab /var/lib/lab
mount -t tmpfs run /run
mount --mkdir --move /var/lib/lab /run/lab

# The kubelet insists on these machine-wide values, so it is shown files that have them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

# The mounts were made private first, so they are shared only with this node's containers.
mount --make-rshared /

containerd --config "$folder/containerd.toml" >"/run/lab/logs/$name-containerd" 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do
    kill -0 $!
    sleep 0.1
done
for archive in /run/lab/images/*.tar; do
    ctr --connect-timeout 3m --namespace k8s.io images import "$archive"
done
kubelet --config "$folder/kubelet.json" --kubeconfig "$LAB_KUBECONFIG" --node-ip "$LAB_ADDRESSES" &
wait -n
