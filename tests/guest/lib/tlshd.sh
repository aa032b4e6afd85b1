# shellcheck shell=bash disable=SC2154
# The daemon that makes the handshakes of the guest's kernel. GUEST_RELEASES must name its release.

# start_tlshd RELEASE: in place of any that runs.
start_tlshd() {
    stop_tlshd
    printf '%s\n' '[debug]' 'loglevel=1' >"$work/tlshd.conf"
    "/run/job/$1/tlshd" --stderr --config "$work/tlshd.conf" &>"$work/tlshd.log" &
    tlshd=$!
    eventually tlshd_listens
}

stop_tlshd() {
    [[ -v tlshd ]] || return 0
    kill "$tlshd"
    wait "$tlshd" || true
    unset tlshd
}

# It has a socket of generic netlink, protocol 16, that has joined a group.
tlshd_listens() {
    kill -0 "$tlshd" || fail "tlshd has ended: $(<"$work/tlshd.log")"
    grep -Eq "^[0-9a-f]+ +16 +[0-9]+ +0*[1-9a-f]" /proc/net/netlink
}
