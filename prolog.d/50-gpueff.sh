#!/bin/sh
# gpueff: starts recording this job's GPUs. A hook that fails drains the node, so this one never does.
export PATH="${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
timeout -s KILL 1.9 gpueff prolog </dev/null
exit 0
