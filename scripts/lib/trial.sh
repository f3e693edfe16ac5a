# shellcheck shell=bash
# The least that an installed module must do: admit a request, and refuse the next. Needs packages.sh and curl.

# Writes limits.conf for an http block, and an nginx.conf around it, into a directory of a root, which may be empty.
write_trial() {
    local root=$1 directory=$2 load_module=$3
    mkdir -p "$root$directory"
    cat >"$root$directory/limits.conf" <<END
limit_id_key \$caller header=X-API-Key;
limit_id_zone \$caller zone=hourly:1m quota=1/1h;
server {
    listen unix:$directory/socket;
    location / { limit_id zone=hourly; empty_gif; }
}
END
    cat >"$root$directory/nginx.conf" <<END
$load_module
daemon off;
pid $directory/nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    $(printf "%s_temp_path $directory/temp; " client_body proxy fastcgi uwsgi scgi)
    include $directory/limits.conf;
}
END
}

# Runs a command that serves the trial in a directory, and spends the quota.
expect_refusal() (
    local directory=$1 deadline=$((SECONDS + 60)) statuses
    "${@:2}" &
    trap 'kill $! 2>/dev/null; wait' EXIT
    # A socket's whole path may be too long to connect to.
    cd "$directory" || exit
    until [[ -S socket ]]; do
        if ! kill -0 $! 2>/dev/null || ((SECONDS > deadline)); then fail "nginx did not start"; fi
        sleep 0.1
    done
    # nginx listens just after it has made the file.
    sleep 0.2
    statuses=$(curl --silent --max-time 60 --noproxy '*' --unix-socket socket \
        --header 'X-API-Key: alice' --output '#1.out' --write-out '%{http_code} ' 'http://localhost/[1-2]') || true
    [[ $statuses == "200 429 " ]] || fail "expected 200 and 429, but got: $statuses"
    echo "200, then 429" >&2
)
