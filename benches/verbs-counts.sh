#!/bin/bash
# What one message asks of the device, under fi_pingpong on ferrofab's plug-in and on libfabric's verbs;ofi_rxm.
#
#   cargo xtask plugin && cargo xtask vm benches/verbs-counts.sh [SIZE...]
#
# Each figure is both sides' count for 128 round trips less that for 64, so that it leaves out the set-up.
set -euo pipefail
quirks=$(mktemp)
cc -shared -fPIC -O1 providers/verbs/tests/quirks.c -o "$quirks" -lrdmacm -libverbs
export FI_PROVIDER_PATH=$PWD/target/plugin FERROFAB_PROVIDER=verbs FERROFAB_TEST_QUIRKS=report
# rxm sizes its completion queue by these, and Soft-RoCE cannot make one of the default size.
export FI_UNIVERSE_SIZE=16 FI_OFI_RXM_USE_SRX=1 FI_OFI_RXM_MSG_RX_SIZE=128

run() {
    local side=(timeout 120 env LD_PRELOAD="$quirks" fi_pingpong -p "$1" -e rdm -S "$2" -I "$3")
    "${side[@]}" 2>&1 &
    until ss -Hltn 'sport = :47592' | grep -q .; do sleep 0.1; done
    "${side[@]}" "$RDMA_ADDR" 2>&1
    wait $!
}

echo "| bytes | provider | copies | work requests | doorbells | registrations |"
echo "|--:|---|--:|--:|--:|--:|"
for size in ${@:-8 1024 4096 16384 65536 1048576}; do
    for provider in ferrofab 'verbs;ofi_rxm'; do
        { run "$provider" $size 64; echo more; run "$provider" $size 128; } | awk -F '[ =]' -v size=$size -v name="$provider" '
            /^more/ { sign = 2 }
            /^quirks:/ { for (i = 2; i < NF; i += 2) n[$i] += (sign - 1) * $(i + 1) / 128 }
            # What goes by a send is copied into a buffer and out of another.
            END { printf "| %d | %s | %d | %.2f | %.2f | %.2f |\n", size, name, (n["rdma"] > size / 2) ? 0 : 2,
                  n["requests"], n["doorbells"], n["registrations"] }'
    done
done
