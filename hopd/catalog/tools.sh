#!/bin/sh
# Run inside the tools recipe, after finish.sh. It leaves in /tmp/tools what boxes have at /run/hopd-tools.
# Each program is pointed at that folder's own loader and libraries, so it runs whatever the image has or lacks.
set -eu
home=/run/hopd-tools
mkdir -p /tmp/tools/root /tmp/tools/agents
cd /tmp/tools/root
mkdir bin etc lib libexec share

for name in bash curl diff find fusermount3 git-lfs grep gzip hostname ip mount nft pgrep pkill ps rsync scp sed setpriv ssh sshfs \
        tar umount xargs; do
    cp "$(command -v $name)" bin/
done
cp $(dpkg -L coreutils | grep '^/usr/bin/.') bin/
cp /usr/bin/dash bin/sh
cp /usr/bin/mawk bin/awk
cp /usr/bin/python3 bin/python3
cp /usr/bin/kmod libexec/modprobe
cp /usr/lib/openssh/sftp-server libexec/
cp /usr/bin/setpriv libexec/as-root
cp -a /usr/lib/git-core /usr/lib/modules "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')" lib/
cp --remove-destination /usr/bin/git lib/git-core/git
cp -a /usr/share/git-core /usr/share/terminfo share/
cp /etc/ssl/certs/ca-certificates.crt etc/
find lib -xtype l -delete
mkdir usr && ln -s ../lib usr/lib

script() { printf '#!%s\n%s\n' "$home/bin/sh" "$2" > "$1" && chmod 755 "$1"; }
script bin/git "GIT_EXEC_PATH=$home/lib/git-core GIT_TEMPLATE_DIR=$home/share/git-core/templates exec $home/lib/git-core/git \"\$@\""
script bin/git-upload-pack "exec $home/bin/git upload-pack \"\$@\""
script bin/git-upload-archive "exec $home/bin/git upload-archive \"\$@\""
script libexec/load-module "exec $home/libexec/modprobe --dirname $home --config /dev/null \"\$@\""
ln -s /run/box-guest/box_guest/bin/sudo bin/sudo

# Each agent becomes `agent` on a disk of its own. On the other disks its link leads nowhere.
for link in /usr/local/bin/*; do
    folder=$(readlink "$link" | cut -d/ -f1-3)
    ln -s "../agent$(readlink "$link" | sed "s|^$folder||")" "bin/${link##*/}"
    mv "$folder" "../agents/${link##*/}"
done

cp /lib64/ld-linux-x86-64.so.2 /usr/lib/x86_64-linux-gnu/libgcc_s.so.1 lib/
find bin libexec lib/git-core lib/python3* ../agents -type f \( -perm -100 -o -name '*.so' \) | while read -r file; do
    libraries=$(ldd "$file" 2>/dev/null | awk '$3 ~ /^\// { print $3 }')
    [ -z "$libraries" ] || cp --update=none $libraries lib/
    if [ -n "$libraries" ] && patchelf --print-interpreter "$file" >/dev/null 2>&1; then
        # In one call, or in the other order, patchelf breaks a program that is not position-independent.
        patchelf --force-rpath --set-rpath $home/lib "$file"
        patchelf --set-interpreter $home/lib/ld-linux-x86-64.so.2 "$file"
    fi
done
ln -s "$PWD" $home
bin/python3 -I -c 'import asyncio, ctypes, ssl'
chmod 755 bin/fusermount3 bin/mount bin/umount
chgrp 1000 libexec/as-root
chmod 4750 libexec/as-root
