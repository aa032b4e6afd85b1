# shellcheck shell=bash
# What scenarios share. A scenario is one file, which is read both on the host and in the guest:
#
#   #!/usr/bin/env bash
#   source tests/guest/lib.sh
#
#   survives_a_kill() {                       # runs in the guest
#       use "$1"                              # soft and tcp: the appliance is on the host; verbs: in the guest
#       start_appliance "$(listener)" "$(volume db file 64MiB)" "$(export_of db db)"
#       connect db
#       target kill_appliance                 # `target` runs a command where the appliance is, `host` on the host
#       target start_again
#       verify "$device" --size=1M
#       disconnect
#       stop_appliance
#   }
#   main() { for each in soft verbs tcp; do check survives_a_kill "$each"; done; }
#   run_in_guest main
#
# The first command that fails ends the scenario, and so does a warning from the guest's kernel.
# Each side has a private directory $work. The host's side has a network namespace of its own.
# `CHECKS=REGEX tools/test NAME` runs only the checks that match. WAIT_SECONDS is the longest wait (120 s).
set -Eeuo pipefail
shopt -s inherit_errexit

source tests/guest/lib/appliance.sh
source tests/guest/lib/initiator.sh
source tests/guest/lib/load.sh
source tests/guest/lib/peer.sh

# check FUNCTION [ARG...]: one named part of a scenario.
check() {
    [[ $* =~ $chosen_checks ]] || { host skipped "$*: CHECKS does not match it" && return; }
    local started=$SECONDS
    echo "--- $*"
    "$@"
    expect_no_kernel_warning
    echo "ok  $* ($((SECONDS - started)) s)"
}

# skipped WHAT: on the host, tells `tools/test` of something that did not run.
skipped() {
    if [[ -v TEST_SKIPS ]]; then echo "$1" >>"$TEST_SKIPS"; else echo "SKIPPED $1"; fi
}

# host COMMAND...: runs a command, or one of the scenario's functions, in a subshell on the host, and gives
# its output and status. It sees none of the guest's variables. Only one may be under way at a time.
host() {
    if [[ $side == host ]]; then "$@"; return; fi
    local status output
    echo "${*@Q}" >&"$channel"
    read -r -u "$channel" status
    IFS= read -r -d '' -u "$channel" output
    printf %s "$output"
    return "$status"
}

# json TEXT FILTER: jq takes a second to start in the guest.
json() {
    host jq --null-input --raw-output --argjson text "$1" "\$text | $2"
}

# build_suite NAME: before the guest starts, builds a Rust test that `"$(host suite)"` then runs in it.
build_suite() {
    SUITE=$(tools/test-binary "$1")
    export SUITE
}

suite() {
    echo "$SUITE"
}

# at_exit COMMAND...: on the host, undoes something however the scenario ends. The last one runs first.
at_exit() {
    echo "${*@Q}" >>"$work/at-exit"
}

# run_in_guest FUNCTION: a scenario's last line. The GUEST_* settings of tools/guest apply.
run_in_guest() {
    trap 'echo "${BASH_SOURCE[0]}:$LINENO: status $? from: $BASH_COMMAND" >&2' ERR
    case $side in
    outside) enter_namespace ;;
    host) serve_guest ;;
    guest | peer)
        local ports=(/dev/vport*p1)
        exec {channel}<>"${ports[0]}"
        trap 'leave_guest $?' EXIT
        if [[ $side == peer ]]; then serve_first_guest; else "$1"; fi
        expect_no_kernel_warning
        ;;
    esac
}

enter_namespace() {
    local net=scenario-$$
    tools/guest --make-net "$net"
    exec ip netns exec "$net" "$0" --host "$net"
}

serve_guest() {
    local requests replies request
    trap 'leave_host $?' EXIT
    trap 'exit 143' INT TERM
    mkfifo "$work"/pipe.{in,out}
    exec {requests}<>"$work/pipe.out" {replies}<>"$work/pipe.in"
    GUEST_PIPE=$work/pipe GUEST_TIMEOUT=${GUEST_TIMEOUT:-850} \
        tools/guest --net "$namespace" "$0" --guest "$chosen_checks" "$wait_seconds" &
    guest=$!
    while kill -0 "$guest" 2>/dev/null; do
        read -r -t 0 -u "$requests" || { nap 0.02; continue; }
        read -r -u "$requests" request
        answer "$request" >&"$replies"
    done
    wait "$guest" || exit
}

# answer REQUEST: runs it, and prints its status and its output.
answer() {
    local status
    # In the background, since `set -e` is void inside a command whose status is tested.
    (trap - ERR; eval "$1") >"$work/reply" &
    wait $! && status=0 || status=$?
    echo "$status"
    tr -d '\0' <"$work/reply"
    printf '\0'
}

leave_host() {
    trap - ERR
    set +e
    if kill "$guest" 2>/dev/null; then wait "$guest"; fi
    (($1 == 0)) || show_appliance
    if appliance_runs; then (kill_appliance); fi
    if [[ -f $work/at-exit ]]; then eval "$(tac "$work/at-exit")"; fi
    rm -rf "$work"
    ip netns delete "$namespace"
}

leave_guest() {
    trap - ERR
    set +e
    (($1 != 0)) || return 0
    echo "--- the guest's kernel log ends:"
    dmesg | tail -n 20
    show_appliance
}

case ${1:-} in
--guest | --peer) side=${1#--} chosen_checks=$2 wait_seconds=$3 work=$(mktemp -d) ;;
--host) side=host chosen_checks=${CHECKS:-} work=$(mktemp -d) namespace=$2 guest='' ;;
*) side=outside ;;
esac
