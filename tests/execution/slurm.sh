#!/bin/sh
# A one-node Slurm in the folder $1. Run it under `unshare --net --mount --pid --uts`: it has only
# a loopback of its own, and its config hides the site's only there.
set -eu
[ "$$" = 1 ] || { echo "not in a private namespace" >&2; exit 1; }
cd "$1"
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm's address look-up wants more than 127.0.0.1.
mkdir etc state spool
head -c 1024 /dev/urandom >munge.key
chmod 400 munge.key
cat >etc/slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$1/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation=$1/state
SlurmdSpoolDir=$1/spool
SlurmctldPidFile=$1/slurmctld.pid
SlurmdPidFile=$1/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=main Nodes=localhost Default=YES State=UP
END
mount --bind etc /etc/slurm
munged --force --key-file="$1/munge.key" --socket="$1/munge" --pid-file="$1/munged.pid" \
    --log-file="$1/munged.log" --seed-file="$1/munged.seed"
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
touch started
wait
