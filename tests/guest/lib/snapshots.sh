# shellcheck shell=bash disable=SC2154
# Snapshots, clones and a rollback of a mounted filesystem, as Linux sees them. All of it runs in the guest.
# It wants `use`, and a running appliance that has one pool of any kind, with 512 MiB available.

# Makes and deletes the volumes and exports `db` and `copy`, and the snapshot `busy`.
a_busy_filesystem_is_snapshotted_cloned_and_rolled_back() {
    local mount=$work/db identity before after original answer
    eventually holds pools '.[0].state == "online"'
    serve_volume db '"size": "96MiB"'
    original=$device identity=$(identity_of "$device")
    mkfs.ext4 -q "$device"
    mkdir -p "$mount"
    mount -o errors=remount-ro "$device" "$mount"
    start_writing "$mount"
    eventually has_written 8

    before=$(files_written)
    quietly take_snapshot
    after=$(files_written)
    eventually has_written $((after + 4))

    serve_volume copy '"from_snapshot": "busy", "size": "128MiB"'
    expect "the clone's identity" "$(identity_of "$device")" != "$identity"
    expect "the clone's size" "$(blockdev --getsize64 "$device")" -eq $((128 << 20))
    expect_filesystem "$device" "$before" "$after"
    # Whatever is written to the clone must show in neither its source nor the snapshot.
    verify "$device" --size=4m --bsrange=4k-128k
    refused in_use roll_back

    stop_writing
    umount "$mount"
    expect_filesystem "$original" "$(files_written)" "$(files_written)"
    disconnect
    eventually holds connections 'length == 0'
    answer=$(roll_back) || fail "the rollback: $answer"
    eventually holds volumes/db '.state == "online"'
    connect db
    expect 'the identity after the rollback' "$(identity_of "$device")" = "$identity"
    expect_filesystem "$device" "$before" "$after"
    echo "the snapshot has the first $before files of $(files_written)"

    disconnect
    local route
    for route in exports/{db,copy} volumes/db snapshots/busy volumes/copy; do
        api "$route" --request DELETE >/dev/null
    done
    eventually holds pools '.[0] | .volumes == 0 and .snapshots == 0 and .undeclared == []'
}

# serve_volume NAME FIELDS: makes it and an export of that name, and connects.
serve_volume() {
    api volumes --data "{\"name\": \"$1\", $2}" >/dev/null
    eventually holds "volumes/$1" '.state != "opening"'
    api exports --data "{\"name\": \"$1\", \"volumes\": [\"$1\"], \"hosts\": \"any\"}" >/dev/null
    # In Ceph it stands by until it is exported.
    eventually holds "volumes/$1" '.state == "online"'
    connect "$1"
}

take_snapshot() {
    api snapshots --data '{"name": "busy", "volume": "db"}' >/dev/null
    eventually holds snapshots/busy '.state == "ready"'
}

roll_back() {
    api volumes/db/rollback --data '{"snapshot": "busy"}' --stderr -
}

identity_of() {
    cat "/sys/block/${1#/dev/}"/{uuid,nguid}
}

# start_writing DIRECTORY: numbered files, one by one. Each gets its line in $work/sums once it is durable.
# Whenever that waits, fio keeps writes in flight.
start_writing() {
    rm -f "$work/enough"
    : >"$work/sums"
    write_files "$1" &
    writer=$!
    (cd "$work" && exec nice -n 19 fio --thread --filename="$1/load" --size=8m --ioengine=libaio --direct=1 \
        --iodepth=4 --rw=randwrite --time_based --runtime=1h --name=load) >"$work/load.log" 2>&1 &
    load=$!
    eventually has_load "$1"
}

has_load() {
    kill -0 "$load" || fail "fio has ended: $(<"$work/load.log")"
    [[ -s $1/load ]]
}

write_files() {
    local number sum
    for ((number = 1; ; number++)); do
        [[ ! -e $work/enough ]] || return 0
        sum=$(head --bytes $((RANDOM + 1)) /dev/urandom | tee "$1/$number" | md5sum)
        sync "$1/$number" "$1"
        echo "${sum%-}$number" >>"$work/sums"
    done
}

stop_writing() {
    touch "$work/enough"
    wait "$writer"
    kill "$load" || fail "fio has ended: $(<"$work/load.log")"
    wait "$load" || true
    expect "fio's report" "$(<"$work/load.log")" '=~' 'err= 0.*WRITE: bw='
}

files_written() {
    local lines
    mapfile lines <"$work/sums"
    echo "${#lines[@]}"
}

has_written() {
    kill -0 "$writer" || fail 'the writer has ended'
    (($(files_written) >= $1))
}

# expect_filesystem DEVICE FIRST LAST: after its journal has been replayed, as after a power cut, it has no error.
# The files up to FIRST are whole, and there is none that was begun after LAST + 1 had ended.
expect_filesystem() {
    local mount=$work/checked report
    mkdir -p "$mount"
    mount "$1" "$mount"
    head --lines "$2" "$work/sums" | (cd "$mount" && md5sum --check --quiet --strict)
    [[ ! -e $mount/$(($3 + 2)) ]] || fail "$1 has a file that was written later"
    umount "$mount"
    report=$(e2fsck -fn "$1" 2>&1) || fail "e2fsck: $report"
}
