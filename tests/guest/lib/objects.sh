# shellcheck shell=bash disable=SC2154
# An appliance with the bucket `models`.

export AWS_ACCESS_KEY_ID=writer AWS_SECRET_ACCESS_KEY=a-secret-for-tests

# start_with_bucket TABLE...
start_with_bucket() {
    target install_appliance "transfers.channel_idle_seconds = 15" "bucket = [{ name = 'models', path = 'models' }]" \
        "access_key = [{ id = 'writer', secret_file = 'secret', buckets.models = 'read-write' }]" \
        "$(listener "$address:9000" | sed s/nvme-rdma/s3/)" "$@"
    target write_secret
    target start_again
}

write_secret() {
    echo "$AWS_SECRET_ACCESS_KEY" >"$work/appliance/secret"
}

# s3 KEY CURL_OPTION...
s3() {
    curl --disable --noproxy '*' --silent --show-error --fail-with-body --aws-sigv4 aws:amz:us-east-1:s3 \
        --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
        "${@:2}" "http://$address:9000/models/$1"
}

nothing_is_held() {
    holds connections/registry '.reserved + .live + .lingering + .poisoned == 0' &&
        holds stats '[.transfers.usage[]] | add == 0'
}
