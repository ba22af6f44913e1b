#!/busybox sh
# The emulated host's init. It runs the command in /job on a copy-on-write view of the outer machine's files.
set -e
/busybox mkdir -p /bin /proc /sys /outer /changes /overlay /new
/busybox --install -s /bin
export PATH=/bin
# Sets $modules, $share and $cwd, and defines each_kept_path and with_command.
. /job

mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "ro,cache=loose,$options" outer /outer
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/outer,upperdir=/changes/upper,workdir=/changes/work root /overlay
mount --bind /overlay /new

mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 -o favordynmods cgroup /new/sys/fs/cgroup
echo '+cpu +cpuset +io +memory +pids' >/new/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/pts /new/dev/shm
mount -t devpts -o ptmxmode=666 devpts /new/dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
for dir in /dev/shm /tmp /run; do mount -t tmpfs -o size=90% tmpfs "/new$dir"; done

# A checkout or cache in /tmp has just been covered.
uncover() {
  [ -e "/new$1" ] || { mkdir -p "/new$1" && mount --bind "/overlay$1" "/new$1"; }
}
each_kept_path uncover
if [ -n "$share" ]; then
  mkdir -p "/new$share"
  mount -t 9p -o "$options" share "/new$share"
fi

# The kernel loads everything else on demand, through the outer machine's modprobe.
mkdir -p /new/lib/modules
mount --bind "/new$modules" /new/lib/modules
ip link set lo up
hostname emulated-host

# The jailer's pivot_root refuses to work in a mere chroot.
cp /busybox /job /run-job /new/run/
exec switch_root /new /run/busybox sh /run/run-job
