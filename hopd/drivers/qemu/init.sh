#!/busybox sh
# A VM's first program: mounts the box's disk and the tools, puts box-guest in place, and becomes its supervisor.
set -e
bb=/busybox
$bb mkdir -p /dev /sys /disk
$bb mount -t devtmpfs devtmpfs /dev
$bb mount -t sysfs sysfs /sys
for module in /modules/*; do $bb insmod "$module"; done
until [ -b /dev/vda ]; do $bb usleep 10000; done
for block in /sys/block/vd*; do
    read -r is_read_only < "$block/ro"
    if [ "$is_read_only" = 1 ]; then tools=dev/${block##*/}; else disk=/dev/${block##*/}; fi
done
$bb mount -t ext4 -o discard,noinit_itable "$disk" /disk
until set -- /dev/vport*p1 && [ -c "$1" ]; do $bb usleep 10000; done
link=$1

cd /disk
for folder in dev proc run sys; do [ -d $folder ] && [ ! -L $folder ] || $bb rm -f $folder; done
$bb mkdir -p dev proc run sys /dev/pts /dev/shm
$bb mount --move /dev dev
$bb mount --move /sys sys
$bb mount -t proc proc proc
$bb mount -t cgroup2 cgroup2 sys/fs/cgroup
$bb mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts dev/pts
$bb mount -t tmpfs -o nosuid,nodev tmpfs dev/shm
$bb mount -t tmpfs -o nosuid,nodev,mode=755 tmpfs run
$bb mkdir -m 1777 run/lock
$bb ln -s /proc/self/fd /proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2 dev/
$bb mv dev/0 dev/stdin
$bb mv dev/1 dev/stdout
$bb mv dev/2 dev/stderr
$bb hostname box
$bb cp -a /box-guest run/
if [ -n "$tools" ]; then
    $bb mkdir run/hopd-tools
    $bb mount -t ext4 -o ro "$tools" run/hopd-tools
    echo /run/hopd-tools/libexec/load-module > proc/sys/kernel/modprobe
fi
exec $bb switch_root /disk ${tools:+/run/hopd-tools/bin/sh} /run/box-guest/box_guest/bin/start "$link"
