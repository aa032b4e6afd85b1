# shellcheck shell=bash disable=SC2154
# OpenSSL as a host's TLS, on the host's side. Linux connects to a relay in the clear, and s_client carries that on.

# start_relay PORT TO_ADDRESS
start_relay() {
    busybox nc -ll -p "$1" -e sh -c "exec openssl s_client -connect $2 -quiet -no_ign_eof -nocommands \
        -psk_session $work/session -psk_identity \"\$(cat $work/identity)\" 2>>$work/relay.log" &>>"$work/relay.log" &
    at_exit kill $!
    eventually is_listening "$1"
}

is_listening() {
    [[ -n $(ss --no-header --listening --tcp "sport = $1") ]]
}

# give_relay IDENTITY PSK: PSK is in hex. s_client takes one for SHA-384 only as a session, which has the cipher suite.
give_relay() {
    printf %s "$1" >"$work/identity"
    printf '%s\n' 'asn1=SEQUENCE:session' '[session]' 'format=INT:1' 'protocol=INT:0x0304' \
        "suite=FORMAT:HEX,OCT:13${1:6:2}" 'id=OCT:' "key=FORMAT:HEX,OCT:$2" >"$work/session.conf"
    openssl asn1parse -genconf "$work/session.conf" -noout -out - | openssl sess_id -inform DER -out "$work/session"
}

# secret_of KEY: in hex. The interchange format has it in base 64, with a checksum.
secret_of() {
    cut -d : -f 3 <<<"$1" | base64 --decode | head -c -4 | basenc --base16 --wrap 0
}

# derive_for_relay KEY VERSION HOST SUBSYSTEM: the standard derivation (NVMe over TCP specification, TLS PSK and PSK
# identity derivation), from a key in the interchange format.
derive_for_relay() {
    local hash sha retained digest identity context
    hash=$(cut -d : -f 2 <<<"$1")
    sha=SHA$((128 + 128 * 10#$hash)) identity="NVMe$2R$hash $3 $4"
    retained=$(hkdf "$sha" "$(secret_of "$1")" HostNQN "$3")
    context=$identity
    if (($2 == 1)); then
        digest=$(printf %s "$3 $4 NVMe-over-Fabrics" | openssl mac -digest "$sha" -macopt "hexkey:$retained" -binary HMAC | base64)
        identity+=" $digest" context="$hash $digest"
    fi
    give_relay "$identity" "$(hkdf "$sha" "$retained" nvme-tls-psk "$context")"
}

# hkdf SHA KEY LABEL CONTEXT: HKDF-Extract, and then OpenSSL's own HKDF-Expand-Label. Keys are in hex.
hkdf() {
    local kdf=(openssl kdf -keylen $((${#2} / 2)) -digest "$1") secret
    secret=$("${kdf[@]}" -kdfopt mode:EXTRACT_ONLY -kdfopt "hexkey:$2" HKDF | tr -d :)
    "${kdf[@]}" -kdfopt mode:EXPAND_ONLY -kdfopt "hexkey:$secret" -kdfopt 'prefix:tls13 ' -kdfopt "label:$3" \
        -kdfopt "data:$4" TLS13-KDF | tr -d ':\n'
}
