#!/bin/sh
# Runs a command in a network namespace that has only loopback, since the engines listen on every interface.
unset PYTHONDONTWRITEBYTECODE  # or every worker compiles its engine again
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
