#!/usr/bin/env bash
# From the checkout, on a file system that every node sees, with its environment active:
#   sbatch deploy/slurm.sbatch deploy/configs/70b.yaml
# `scancel --batch --signal=TERM JOB` lets requests finish first, and so does the time limit.
#
#SBATCH --job-name=twinpool
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@180
#SBATCH --no-kill
set -euo pipefail

config=${1:?give a Twinpool config}
: "${TWINPOOL_API_KEY:?must be set, as the port is open to the network}"
: "${TWINPOOL_ADMIN_KEY:?must be set, for status, apply and drain}"

# Whoever can reach Ray's ports could otherwise run code as you.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

address_of() {
  getent ahostsv4 "$1" | awk '$1 !~ /^127\./ && !found++ { print $1 } END { exit !found }' ||
    { echo "$1 has no address beyond loopback" >&2; return 1; }
}

# A step for each node, so that the loss of one ends no other.
start_ray() {
  local node=$1 address
  shift
  address=$(address_of "$node")
  srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    ray start --block --disable-usage-stats --node-ip-address="$address" \
    --object-store-memory=1000000000 "$@" &
}

head=$SLURMD_NODENAME  # `serve` must be on a node of the cluster, and runs where this script does
ray_address=$(address_of "$head"):6379

start_ray "$head" --head --port=6379 --include-dashboard=false
timeout 300 bash -c "until ray health-check --address $ray_address 2>/dev/null; do sleep 2; done"
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  [[ $node == "$head" ]] || start_ray "$node" --address="$ray_address"
done

# `serve` refuses a config that is larger than the cluster, so every node must have joined.
timeout 300 python - "$ray_address" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys
import time

import ray

ray.init(address=sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

echo "Twinpool will listen at http://$head:8000"
# It takes this shell's place, and so gets Slurm's signal. Ray's steps end with the job.
exec "$SLURM_SUBMIT_DIR/deploy/keep-serving.sh" "$config" \
  --ray-address "$ray_address" --host 0.0.0.0 --port 8000
