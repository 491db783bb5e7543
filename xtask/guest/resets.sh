# In a network namespace of its own: runs a job of `endure`, and resets ferrofab's connections every 100 ms until it ends.
set -e
export PATH=$PATH:/usr/sbin:/sbin FERROFAB_PORT_RANGE=20000-20099
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
ip link set lo up
"$@" "$folder/enough" >"$folder/output" &
job=$! resets=0
while kill -0 $job 2>/dev/null; do
    sleep 0.1
    grep -q "under way" "$folder/output" || continue
    # The launcher's own connections are spared.
    ss --kill --tcp state established 'sport >= :20000 and sport <= :20099' >/dev/null
    if ((++resets == 25)); then touch "$folder/enough"; fi
done
cat "$folder/output"
wait $job
