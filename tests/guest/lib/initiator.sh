# shellcheck shell=bash disable=SC2034,SC2154
# Linux's initiator, in the guest. `use` chooses the transport and the address.

nqn_prefix=nqn.2026-12.io.rocewell
host_identity=(--hostnqn nqn.2026-12.com.example:guest --hostid 7b0c5e0a-3d5c-4c39-9d0e-2f6d1a8b4c01)

# fabrics VERB [OPTION...]: nvme discover, connect or connect-all.
fabrics() {
    nvme "$1" --transport "$transport" --traddr "$address" --trsvcid 4420 "${host_identity[@]}" "${@:2}"
}

# connect EXPORT [OPTION...]: sets $controller, such as nvme0, and $device, the export's first namespace.
# The long keep-alive time-out is for a loaded machine.
connect() {
    local output
    output=$(fabrics connect --nqn "$nqn_prefix:$1" --keep-alive-tmo 60 --reconnect-delay 1 \
        --output-format json "${@:2}") || return
    [[ $output =~ nvme[0-9]+ ]] || fail "nvme connect named no controller: $output"
    controller=${BASH_REMATCH[0]}
    eventually find_device "$1"
}

# says FILE TEXT: an attribute may go, or fail, while it is read, and that would end the shell in `$(<FILE)`.
says() {
    local text
    read -r text 2>/dev/null <"$1" && [[ $text == "$2" ]]
}

# find_device EXPORT [NSID]: sets $device, if that namespace (1) has appeared.
find_device() {
    local disk
    for disk in /sys/class/nvme-subsystem/*/nvme*n*; do
        { says "$disk/../subsysnqn" "$nqn_prefix:$1" && says "$disk/nsid" "${2:-1}"; } || continue
        device=/dev/${disk##*/}
        [[ -b $device ]] && return
    done
    return 1
}

# start_nvmet EXPORT: Linux's own target serves a RAM disk on TCP in the guest, to no host yet. Sets $subsystem.
start_nvmet() {
    local port=/sys/kernel/config/nvmet/ports/1 pair
    subsystem=/sys/kernel/config/nvmet/subsystems/$nqn_prefix:$1
    modprobe -a nvmet-tcp brd
    mkdir "$subsystem" "$subsystem/namespaces/1" "$port"
    echo /dev/ram0 >"$subsystem/namespaces/1/device_path"
    echo 1 >"$subsystem/namespaces/1/enable"
    for pair in trtype=tcp adrfam=ipv4 traddr=192.0.2.2 trsvcid=4420; do echo "${pair#*=}" >"$port/addr_${pair%=*}"; done
    ln -s "$subsystem" "$port/subsystems/"
}

# controller_is STATE [CONTROLLER]: such as live or connecting.
controller_is() {
    says "/sys/class/nvme/${2:-$controller}/state" "$1"
}

# Disconnects every controller.
disconnect() {
    local each
    for each in /sys/class/nvme/nvme*; do
        if [[ -e $each ]]; then echo 1 >"$each/delete_controller"; fi
    done
}

# verify FILE [FIO_OPTION...]: writes blocks of 4 KiB to 1 MiB at random, then reads them back and checks them.
# Each run has a seed of its own, so what an earlier one left cannot pass.
verify() {
    local output
    output=$(cd "$work" && fio --thread --filename="$1" --ioengine=libaio --direct=1 --iodepth=16 \
        --rw=randwrite --bsrange=4k-1m --size=16m --randseed="$SRANDOM" --verify=crc32c --verify_fatal=1 \
        --verify_state_save=0 "${@:2}" --name=verify 2>&1) || fail "fio ${*:2}: $output"
    expect "fio's report" "$output" '=~' 'READ: bw=.*WRITE: bw='
}

expect_no_kernel_warning() {
    # Bit 9 is a warning, bit 7 an oops, bit 5 a bad page.
    expect "the kernel's taint" "$(($(</proc/sys/kernel/tainted) & (1 << 9 | 1 << 7 | 1 << 5)))" -eq 0
}

# quietly COMMAND...: meanwhile the kernel logs nothing at warning level or above: no time-out, reset or I/O error.
quietly() {
    dmesg --clear
    "$@"
    # An emulated machine's clocks complain when its host is busy.
    expect "the kernel's complaints" "$(dmesg --level emerg,alert,crit,err,warn | sed -E '/clocksource|hrtimer/d')" = ''
}
