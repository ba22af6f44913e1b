#!/busybox sh
# The emulated host's init. It runs one job on a copy-on-write view of the outer machine's files.
set -e
/busybox mkdir -p /bin /proc /sys /outer /changes /overlay /new
/busybox --install -s /bin
export PATH=/bin

mount -t proc proc /proc
mount -t devtmpfs dev /dev
# A module for processor features that QEMU lacks fails to load, and is not needed.
for module in /modules/*; do insmod "$module" || true; done
rm -r /modules
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ip link set lo up
hostname emulated-host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work

# The ports are control, stdout, stderr and channel. Each takes one opener, so they stay open from here on.
until [ -e /dev/vport*p4 ]; do sleep 0.1; done
set -- /dev/vport*p[1-4]
exec 5<>"$1" 6>"$2" 7>"$3" 8<>"$4"

# The machine is saved here. QEMU cannot save one that has mounted 9p.
echo waiting >&5
head -n 1 <&5 | base64 -d >/job
# Sets $now, $modules, $share and $cwd, and defines each_kept_path and with_command.
. /job
date -s "@$now" >/dev/null

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "ro,cache=loose,$options" outer /outer
mount -t overlay -o lowerdir=/outer,upperdir=/changes/upper,workdir=/changes/work root /overlay
mount --bind /overlay /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 -o favordynmods cgroup /new/sys/fs/cgroup
echo '+cpu +cpuset +io +memory +pids' >/new/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/pts /new/dev/shm
mount -t devpts -o ptmxmode=666 devpts /new/dev/pts
for dir in /dev/shm /run; do mount -t tmpfs -o size=90% tmpfs "/new$dir"; done
mount -t ext4 -o noatime /dev/vda /new/tmp
chmod 1777 /new/tmp

# A checkout or cache in /tmp has just been covered.
uncover() {
  [ -e "/new$1" ] || { mkdir -p "/new$1" && mount --bind "/overlay$1" "/new$1"; }
}
each_kept_path uncover
if [ -n "$share" ]; then
  mkdir -p "/new$share"
  mount -t 9p -o "$options" share "/new$share"
fi

# The kernel loads other modules on demand, through the outer machine's modprobe.
mkdir -p /new/lib/modules
mount --bind "/new$modules" /new/lib/modules

# The jailer's pivot_root refuses to work in a mere chroot.
cp /busybox /job /run-job /new/run/
exec switch_root /new /run/busybox sh /run/run-job
