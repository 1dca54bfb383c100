#!/busybox/sh
# Process 1 of a guest: runs every executable in /tests, reports, and powers off.
# The kernel's command line names the serial ports OUTPUT and VERDICT.
set -eu
export PATH=/sbin:/bin:/busybox

# The initial root cannot be pivoted away from or remounted, so move to an ordinary one.
if [ $# -eq 0 ]; then
    mkdir /new
    mount -t tmpfs -o size=90%,mode=755 root /new
    for entry in /*; do
        [ "$entry" = /new ] || cp -a "$entry" /new
    done
    exec switch_root /new /init moved
fi

mkdir -p /dev /etc /proc /run /sys /tmp /var
ln -s /run /var/run
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t bpf bpf /sys/fs/bpf
# Opening this is what loads the driver.
mkdir /dev/net
mknod /dev/net/tun c 10 200
ip link set lo up
stty -F "$OUTPUT" -opost

# On Linux 5.10 the tests' own programs count against this, on top of every agent's maps.
ulimit -l unlimited
export NODEPORT_BIN=/sbin/nodeport NODEPORT_CACHE=/cache
# Emulation is slow, and the host has run the full numbers.
export PROPTEST_CASES=150 CHURN_CONNECTIONS=20000
verdict=passed
for test in /tests/*; do
    echo "     Running ${test##*/} on Linux $(uname -r)"
    xargs -a /arguments "$test" --color never || verdict=failed
done </dev/null >"$OUTPUT" 2>&1

# A leaked reference keeps a namespace from ending, and the kernel ends them batch by batch.
# This shell would run its own `ip`, which knows no namespaces.
ends_a_namespace() {
    /sbin/ip netns add last
    /sbin/ip link add last type veth peer netns last
    /sbin/ip netns delete last
    timeout 60 sh -c 'while [ -e /sys/class/net/last ]; do sleep 0.1; done'
}
if ! ends_a_namespace || ! ends_a_namespace; then
    echo "The tests left a namespace that cannot end" >"$OUTPUT"
    verdict=failed
fi

echo $verdict >"$VERDICT"
# Changing a port's settings waits until its output has left.
stty -F "$OUTPUT" opost
stty -F "$VERDICT" -opost
poweroff -f
