#!/bin/sh
# gpuload UTIL MIB SECONDS [INDEX]: works on a fake GPU as a CUDA program would, by default on the first visible one.
scenario=$(dirname "$(readlink -f "$0")")/scenario-$SLURMD_NODENAME
gpu=GPU-$SLURMD_NODENAME-${4:-${CUDA_VISIBLE_DEVICES%%,*}}
tell() {
    # Slurm's SIGTERM may hit date.
    until now_ms=$(date +%s%3N); do :; done
    echo "$now_ms $gpu $*" >>"$scenario"
}
trap 'tell end pid=$$' EXIT
trap 'exit 143' TERM
tell load pid=$$ util="$1" mib="$2"
sleep "$3"
