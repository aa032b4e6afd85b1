# shellcheck shell=bash disable=SC2154
# All that crosses the cable, in the host's $work/capture.

# start_capture: in the guest, as is the next.
start_capture() {
    host run_dumpcap
}

stop_capture() {
    # Once this is in the file, so is all that came before.
    echo end-of-capture >/dev/udp/192.0.2.1/9
    host end_dumpcap
}

run_dumpcap() {
    rm -f "$work/capture"
    dumpcap -q -i tap0 -B 64 -w - >"$work/capture" 2>"$work/capture.log" &
    echo $! >"$work/capture.pid"
    at_exit kill_dumpcap
    eventually test -s "$work/capture"
}

end_dumpcap() {
    eventually grep -q end-of-capture "$work/capture"
    kill_dumpcap
}

kill_dumpcap() {
    [[ ! -f $work/capture.pid ]] || { kill "$(<"$work/capture.pid")" && rm "$work/capture.pid"; }
}
