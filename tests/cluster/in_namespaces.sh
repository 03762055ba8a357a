#!/bin/sh
# Runs test_nodes.py with each Ray node in a network namespace of its own, joined by a bridge in the
# head's. So no node can reach another by loopback, or anything else at all. Needs root and iproute2.
set -eu
cd "$(dirname "$0")/../.."
prefix="twinpool$$-"
trap 'for n in 1 2 3 4; do ip netns delete "$prefix$n" 2>/dev/null || true; done' EXIT
trap 'exit 1' INT TERM

for n in 1 2 3 4; do
    ip netns add "$prefix$n"
    ip -n "$prefix$n" link set lo up
done
ip -n "${prefix}1" link add bridge0 type bridge
ip -n "${prefix}1" address add 10.77.0.2/24 dev bridge0
ip -n "${prefix}1" link set bridge0 up
for n in 2 3 4; do
    ip -n "${prefix}1" link add "to$n" type veth peer name eth0 netns "$prefix$n"
    ip -n "${prefix}1" link set "to$n" master bridge0 up
    ip -n "$prefix$n" address add "10.77.0.$((n + 1))/24" dev eth0
    ip -n "$prefix$n" link set eth0 up
done
ip netns exec "${prefix}1" .venv/bin/pytest tests/cluster/test_nodes.py --namespaces "$prefix" "$@"
