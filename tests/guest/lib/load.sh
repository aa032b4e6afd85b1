# shellcheck shell=bash disable=SC2154
# Verified I/O in the background, for as long as a scenario needs. It wants a fresh sparse volume of 1 GiB or more.

# start_load [FIO_OPTION...]: no block is written twice, so a lost write cannot hide behind an earlier one.
start_load() {
    load_job=(--thread --filename="$device" --ioengine=libaio --direct=1 --iodepth=16 --bs=8k --verify=crc32c
        --verify_fatal=1 --verify_state_save=0 "$@")
    # Linux's NVMe/TCP may send from the submitter's thread, which gets SIGPIPE if the target has just closed.
    (trap '' PIPE && cd "$work" && exec fio --trigger-file=enough --output-format=terse "${load_job[@]}" \
        --rw=randwrite --io_size=800m --verify_backlog=256 --name=load) >"$work/load.log" 2>&1 &
    load=$!
    load_goes_on
}

# load_goes_on [CONTROLLER]: waits for more than one round of writing and verifying on that path.
load_goes_on() {
    local path=${1:-$controller}
    eventually load_has_written "$path" $(($(writes_on "$path") + 300))
}

load_has_written() {
    kill -0 "$load" || fail "fio has ended: $(<"$work/load.log")"
    (($(writes_on "$1") >= $2))
}

writes_on() {
    local paths=(/sys/class/nvme/"$1"/nvme*n1) fields
    read -r -a fields <"${paths[0]}/stat"
    echo "${fields[4]}"
}

# Ends the load, which must have seen no error, and reads all that it wrote once more. Sets $kibibytes.
stop_load() {
    touch "$work/enough"
    wait "$load" || fail "fio: $(<"$work/load.log")"
    kibibytes=$(grep '^3;' "$work/load.log" | cut -d ';' -f 47)
    expect 'KiB written' "$kibibytes" -ge $((300 * 8))
    # The same seed visits the same blocks.
    fio "${load_job[@]}" --rw=randread --io_size="${kibibytes}k" --name=again >"$work/load.log" 2>&1 ||
        fail "fio, reading everything again: $(<"$work/load.log")"
}
