#!/bin/busybox sh
# Process 1 of the initramfs. Lays a scratch layer over the host's files, and hands over to job.sh.
set -e
for tool in cat cp insmod ln mkdir mount switch_root; do /bin/busybox ln -s busybox "/bin/$tool"; done
for module in $(cat /modules/order); do insmod "/modules/$module"; done

share=trans=virtio,version=9p2000.L,msize=512000
mkdir /host /scratch /guest
mount -t 9p -o $share,ro,cache=loose host /host
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /guest

mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount -t devtmpfs dev /guest/dev
mount -t tmpfs run /guest/run
mkdir -p /guest/dev/shm /guest/dev/pts /guest/run/job
mount -t tmpfs shm /guest/dev/shm
mount -t devpts pts /guest/dev/pts
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr
cp /bin/busybox /guest/run/busybox

mount -t 9p -o $share job /guest/run/job
folder=/guest$(cat /guest/run/job/folder)
mkdir -p "$folder"
mount -t 9p -o $share,cache=mmap folder "$folder"
exec switch_root /guest /bin/bash /run/job/job.sh
