#!/bin/sh
# Runs a command in a network namespace that has only loopback; where none can be made, runs it as it is.
for flags in --net "--net --map-root-user"; do
    # shellcheck disable=SC2086
    if unshare $flags ip link set lo up 2>/dev/null; then
        # With 127.0.0.1 alone, glibc resolves no IPv4 address for programs such as SLURM.
        exec unshare $flags sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"' sh "$@"
    fi
done
exec "$@"
