# Runs a command in a network namespace of its own, and resets ferrofab's connections there every 100 ms.
set -e
export PATH=$PATH:/usr/sbin:/sbin FERROFAB_PORT_RANGE=20000-20099
ip link set lo up
"$@" &
job=$!
while kill -0 $job 2>/dev/null; do
    sleep 0.1
    # The launcher's own connections are spared.
    ss --kill --tcp state established 'sport >= :20000 and sport <= :20099' >/dev/null
done
wait $job
