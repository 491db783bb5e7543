# In the guest: runs a job of two ranks with two Soft-RoCE cables between them, and takes the first down under way.
# Its arguments are a number for the cables' names, the rails with E for a rank's end, mpiexec, and `endure`.
set -eo pipefail
export PATH=$PATH:/usr/sbin:/sbin
number=$1 rails=$2 mpiexec=$3 endure=$4
for cable in a b; do
    name=$cable$number
    network=198.19.$((2 * number + 0x$cable))
    ip link add ff${name}1 mtu 9000 type veth peer name ff${name}2 mtu 9000
    for end in 1 2; do
        echo 1 >/proc/sys/net/ipv4/conf/ff$name$end/accept_local
        ip address add $network.$end/24 dev ff$name$end
        ip link set ff$name$end up
    done
    for end in 1 2; do rdma link add rxe$name$end type rxe netdev ff$name$end; done
done
until [[ $(rdma link | grep -c "rxe[ab]$number[12]/1 state ACTIVE") == 4 ]]; do sleep 0.1; done
# auto has its address on an interface that stays up.
export FERROFAB_TCP_INTERFACE=rdma0
rank() { echo -np 1 -env FERROFAB_RAILS "${rails//E/$number$1}" -env FERROFAB_VERBS_DEVICE "rxea$number$1"; }
enough=/run/enough$number connections=0
FI_LOG_LEVEL=info FI_LOG_PROV=none "$mpiexec" -launcher fork -hosts 127.0.0.1 \
    $(rank 1) "$endure" $enough : $(rank 2) "$endure" $enough 2>&1 | while read -r line; do
    if [[ $line == ferrofab:* ]]; then echo "$line" >&2; else echo "$line"; fi
    # Both ends of both rails are up, and then they get time to carry something.
    if [[ $line == *"a link has a new connection"* ]] && ((++connections == 4)); then
        (sleep 4 && ip link set "ffa${number}1" down && touch $enough) &
    fi
done
