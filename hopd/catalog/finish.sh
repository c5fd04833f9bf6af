#!/bin/sh
# The last step of every image, run inside it. It unpacks the kernel and busybox that wait in /tmp/debs, leaves what
# a VM boots from in /tmp/boot, and removes all that tells of the machine that built it.
set -eu

cd /tmp/debs
for deb in *.deb; do dpkg-deb -x "$deb" tree; done
version=$(ls tree/usr/lib/modules)
mkdir -p /usr/lib/modules /tmp/boot/modules
mv "tree/usr/lib/modules/$version" /usr/lib/modules/
depmod "$version"
cp tree/usr/bin/busybox /tmp/boot/

# Unpacked here once, since unpacking under emulation would slow every boot.
python3 - "tree/boot/vmlinuz-$version" <<'PYTHON' | zstd -dq > /tmp/boot/vmlinux
import struct, sys
image = open(sys.argv[1], "rb").read()
offset, length = struct.unpack_from("<II", image, 0x248)
start = (image[0x1F1] + 1) * 512 + offset
sys.stdout.buffer.write(image[start : start + length - 4])
PYTHON
number=10
for module in $(modprobe -S "$version" --show-depends -a virtio_mmio virtio_blk virtio_balloon nft_chain_nat nft_redir |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    /tmp/boot/busybox xzcat "$module" > "/tmp/boot/modules/$number-$(basename "$module" .xz)"
    number=$((number + 1))
done
cd /
rm -r /tmp/debs

rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/99mmdebstrap
sed '/^#/d; s/^Components:.*/Components: main/' /usr/share/doc/apt/examples/debian.sources \
    > /etc/apt/sources.list.d/debian.sources
rm -f /etc/resolv.conf /etc/hostname
touch /etc/resolv.conf /etc/hostname
: > /etc/machine-id
