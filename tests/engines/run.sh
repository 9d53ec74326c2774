#!/bin/sh
# Runs a command in a network namespace that has only loopback, since the engines listen on every interface.
unset PYTHONDONTWRITEBYTECODE  # or every worker compiles its engine again
export HF_HUB_OFFLINE=1
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
