#!/bin/bash
# Process 1 of the guest. Makes the Soft-RoCE device, runs /run/job/command and records its exit status.
# If this script fails, the kernel panics and QEMU exits with no status recorded.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# rdma_cm does not work on 127.0.0.1, so the device gets an interface that leads nowhere.
export RDMA_ADDR=192.0.2.1
ip -batch - <<END
link set lo up
link add rdma0 mtu 9000 type dummy
address add $RDMA_ADDR/24 dev rdma0
link set rdma0 up
END
rdma link add rxe0 type rxe netdev rdma0
ulimit -l unlimited -n 65536
cd "$(</run/job/folder)"

# A port can be open only once, so the command gets pipes instead.
ports=(/dev/vport*)
mkfifo /run/out /run/err
cat /run/out >"${ports[0]}" &
cat /run/err >"${ports[1]}" &

set +e
bash /run/job/command </dev/null >/run/out 2>/run/err
status=$?

# Let the pipes drain, but not for ever: the command may have left a process that holds them.
for _ in {1..20}; do [[ $(jobs -r) ]] && sleep 0.1; done
sync
echo $status >/run/job/status
exec /run/busybox poweroff -f
