# shellcheck shell=bash disable=SC2154
# The daemon that makes the handshakes of the guest's kernel. It needs GUEST_TOOLS.

# start_tlshd: it logs to $work/tlshd.log.
start_tlshd() {
    printf '%s\n' '[debug]' 'loglevel=1' >"$work/tlshd.conf"
    /run/job/tools/tlshd --stderr --config "$work/tlshd.conf" &>>"$work/tlshd.log" &
    eventually tlshd_listens $!
}

# tlshd_listens PID: there is a socket of generic netlink, protocol 16, that has joined a group.
tlshd_listens() {
    kill -0 "$1" || fail "tlshd has ended: $(<"$work/tlshd.log")"
    grep -Eq '^[0-9a-f]+ +16 +[0-9]+ +0*[1-9a-f]' /proc/net/netlink
}
