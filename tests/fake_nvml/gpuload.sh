#!/bin/sh
# gpuload UTIL MIB SECONDS [INDEX]: works on a fake GPU as a CUDA program would, by default on the first visible one.
scenario=$(dirname "$(readlink -f "$0")")/scenario-$SLURMD_NODENAME
gpu=GPU-$SLURMD_NODENAME-${4:-${CUDA_VISIBLE_DEVICES%%,*}}
trap 'echo "$(date +%s%3N) $gpu end pid=$$" >>"$scenario"' EXIT
trap 'exit 143' TERM
echo "$(date +%s%3N) $gpu load pid=$$ util=$1 mib=$2" >>"$scenario"
sleep "$3"
