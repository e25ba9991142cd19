#!/usr/bin/env bash
# Fetches MySQL, MariaDB and PostgreSQL from Debian's unstable suite, and runs them on loopback.
# Usage: servers.sh FOLDER [start|stop] [mysql|mariadb|postgres]...
# The servers listen on FIRST_PORT and the two ports after it. They ask for no password.
set -euo pipefail
. "$(dirname "$0")/packages.sh"

folder=$(realpath -m "$1")
action=${2:-start}
names=${*:3}
root=$folder/root
port=${FIRST_PORT:-15301}
postgres=$root/usr/lib/postgresql/18/bin
declare -A ports=([mysql]=$port [mariadb]=$((port + 1)) [postgres]=$((port + 2)))

as_user=()
if [ "$(id -u)" = 0 ]; then  # The servers refuse to run as root.
    as_user=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
fi

fetch() {
    unpack "$folder" sid mysql-server-core mariadb-server-core postgresql-18 patchelf
    # The programs need a newer C library than the machine may have, so they get their own.
    local loader libraries program
    loader=$(loader_in "$root")
    libraries=$(dirname "$loader"):$(dirname "$loader")/systemd
    for program in "$root"/usr/sbin/{mysqld,mariadbd} "$root"/usr/bin/{my_print_defaults,resolveip} \
        "$postgres"/{postgres,initdb,pg_ctl,pg_basebackup,pg_isready}; do
        run_from "$root" /usr/bin/patchelf \
            --set-interpreter "$loader" --force-rpath --set-rpath "$libraries" "$program"
    done
    touch "$folder/fetched"
}

# Each start_ function runs in its server's folder, and returns when the server is ready.
start_mysql() {
    local server=("${as_user[@]}" "$root/usr/sbin/mysqld" --no-defaults "--basedir=$root/usr"
        "--datadir=$PWD/data" "--log-error=$PWD/log" --secure-file-priv=NULL
        --skip-log-bin)  # MariaDB keeps no binary log either, so their benchmarks compare.
    [ -d data ] || "${server[@]}" --initialize-insecure
    echo "CREATE DATABASE IF NOT EXISTS test;" >init.sql
    "${server[@]}" --daemonize --mysqlx=OFF --bind-address=127.0.0.1 "--port=$1" \
        "--socket=$PWD/socket" "--pid-file=$PWD/pid" "--init-file=$PWD/init.sql"
}

start_mariadb() {
    local place=(--no-defaults "--basedir=$root/usr" "--datadir=$PWD/data")
    [ -d data ] || "${as_user[@]}" "$root/usr/bin/mariadb-install-db" "${place[@]}" \
        --auth-root-authentication-method=normal
    setsid "${as_user[@]}" "$root/usr/sbin/mariadbd" "${place[@]}" --bind-address=127.0.0.1 \
        "--port=$1" "--socket=$PWD/socket" "--pid-file=$PWD/pid" </dev/null &
    until is_running; do
        kill -0 $! && sleep 0.1 || return 1
    done
}

start_postgres() {
    [ -d data ] || "${as_user[@]}" "$postgres/initdb" -D data -U postgres -A trust -E UTF8 --locale=C.UTF-8
    "${as_user[@]}" "$postgres/pg_ctl" start -D data -l log \
        -o "-h 127.0.0.1 -p $1 -k '' -c external_pid_file='$PWD/pid' -c jit=off"
}

# A stale file may name another process by now, so the process must also be one of these programs.
is_running() {
    [ -s pid ] && [[ $(tr '\0' ' ' <"/proc/$(cat pid)/cmdline") == "$root"/* ]]
} 2>/dev/null

case $action in
    start) [ -e "$folder/fetched" ] || fetch ;;
    stop) ;;
    *) echo "The action must be start or stop, not $action." >&2; exit 2 ;;
esac
for name in ${names:-mysql mariadb postgres}; do
    [ -n "${ports[$name]:-}" ] || { echo "There is no server called $name." >&2; exit 2; }
    mkdir -p "$folder/$name"
    cd "$folder/$name"
    if [ "$action" = stop ]; then
        # On SIGTERM, PostgreSQL would wait for its clients to leave.
        if is_running; then kill "-$([ "$name" = postgres ] && echo INT || echo TERM)" "$(cat pid)"; fi
        while is_running; do sleep 0.1; done
        continue
    fi
    [ ${#as_user[@]} = 0 ] || chown nobody .
    if ! is_running && ! "start_$name" "${ports[$name]}" >>output 2>&1; then
        echo "$name did not start. Its logs are in $PWD." >&2
        exit 1
    fi
    case $name in
        postgres) echo "$name: postgres://postgres@127.0.0.1:${ports[$name]}/postgres" ;;
        *) echo "$name: mysql://root@127.0.0.1:${ports[$name]}/test" ;;
    esac
done
