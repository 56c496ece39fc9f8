#!/bin/sh
# `make test-parallel`: runs pytest in a network of its own, which has only loopback.
export KVTIDE_TEST_OWN_NETWORK=1
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec pytest "$@"' sh "$@"
