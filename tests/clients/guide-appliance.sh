# shellcheck shell=bash
# The machine that a guide calls the appliance, for a script that has network and mount namespaces of its own.
# Empty directories stand in for the machine's, and a plain process for the package.

on_appliance() {
    HOME=/srv/home PATH=/srv/bin:$PATH env -C /srv/home bash -e -o pipefail -c "$1" 2>&1
}

install_appliance() {
    ip link set lo up
    ip address add 192.0.2.1/32 dev lo
    mount -t tmpfs tmpfs /srv
    mount -t tmpfs tmpfs /var/lib
    mkdir -p /srv/{bin,home,etc/rocewell}
    ln -s "$ROCEWELL" /srv/bin/rocewell
    cp -a /etc/{alternatives,ld.so.cache} /srv/etc --no-preserve=ownership
    echo 'rocewell:x:0:0::/:' >/srv/etc/passwd
    mount --bind /srv/etc /etc
    echo 'state_dir = "/var/lib/rocewell"' >/etc/rocewell/rocewell.toml
    "$ROCEWELL" serve --config /etc/rocewell/rocewell.toml 2>/srv/log &
    trap 'status=$?; kill %1; wait; ((status == 0)) || cat /srv/log' EXIT
    eventually grep -q 'supervisor: ready' /srv/log
}
