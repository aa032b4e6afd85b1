# shellcheck shell=bash disable=SC2154
# A second guest, at 192.0.2.3, which does as the first one says. It reaches the host, but not the first guest.

# start_peer: on the host. It boots while the first guest goes on.
start_peer() {
    ip tuntap add dev tap1 mode tap
    ip link set tap1 mtu 9000 txqueuelen 10000 up
    ip route add 192.0.2.3 dev tap1 src 192.0.2.1
    mkfifo "$work"/peer.{in,out}
    GUEST_ID=3 GUEST_PIPE=$work/peer GUEST_TIMEOUT=${GUEST_TIMEOUT:-850} \
        tools/guest --net "$namespace" "$0" --peer '' "$wait_seconds" >&2 &
    at_exit end_peer $!
}

end_peer() {
    kill "$1" && tail --pid "$1" --sleep-interval 0.1 --follow /dev/null
}

# peer COMMAND...: runs a command, or one of the scenario's functions, in a subshell in the second guest, and gives its
# output and status.
peer() {
    host ask_peer "$@"
}

ask_peer() {
    local status output
    # Both ends, so that neither opening waits for QEMU.
    exec 3<>"$work/peer.in" 4<>"$work/peer.out"
    echo "${*@Q}" >&3
    read -r -t "$((2 * wait_seconds))" -u 4 status || fail "the second guest did not answer: $*"
    IFS= read -r -d '' -u 4 output
    printf %s "$output"
    return "$status"
}

serve_first_guest() {
    local request
    while read -r -u "$channel" request; do answer "$request" >&"$channel"; done
}
