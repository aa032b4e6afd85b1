# shellcheck shell=bash disable=SC2154
# What the scenarios of both RoCE providers ask of the wire.

# lose_packets INTERFACE: drops a random 1% of the RoCE packets that arrive there, so the sender cannot tell.
lose_packets() {
    nft "add table inet $1
        add chain inet $1 arriving { type filter hook input priority 0; }
        add rule inet $1 arriving iifname $1 udp dport 4791 numgen random mod 100 0 counter drop"
}

# stop_losing_packets INTERFACE: fails unless some were lost.
stop_losing_packets() {
    expect "packets dropped on $1" "$(nft list table inet "$1")" '=~' 'counter packets ([1-9][0-9]*)'
    echo "dropped ${BASH_REMATCH[1]} packets on $1"
    nft delete table inet "$1"
}

# uses_the_disk [FIO_OPTION...]: a host's whole visit to the export `disk`, which has a RAM and a file volume.
uses_the_disk() {
    expect 'the discovery log' "$(fabrics discover)" '=~' \
        "trtype: +$transport.*subnqn: +$nqn_prefix:disk.*traddr: +$address"
    connect disk
    verify "$device" "$@"
    eventually find_device disk 2
    verify "$device" "$@"
    disconnect
    eventually holds status '.connections == 0'
}

allocates_nothing_in_steady_state() {
    local before ram file
    connect disk
    ram=$device
    eventually find_device disk 2
    file=$device
    verify "$ram:$file" --size=8m
    before=$(query stats '[.cores[].allocations] | add')
    verify "$ram:$file" --size=8m --bsrange=4k-64k --fsync=32
    expect 'allocations on the cores' "$(query stats '[.cores[].allocations] | add')" -eq "$before"
    disconnect
}
