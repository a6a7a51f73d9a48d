#!/bin/sh
# gpueff: delivers this job's GPU report. A hook that fails drains the node, so this one never does.
export PATH="${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
timeout -s KILL 4.9 gpueff epilog </dev/null
exit 0
