# The second half of the emulated host's init. Output and exit status leave through virtio ports.
. /run/job
busybox=/run/busybox

port() {
  for name in /sys/class/virtio-ports/*/name; do
    read -r found <"$name" && [ "$found" = "$1" ] && device=${name%/name} && echo "/dev/${device##*/}"
  done
}

# A port takes one opener and short writes, which ordinary programs do not expect of their output.
$busybox mkfifo /run/stdout /run/stderr
$busybox cat /run/stdout >"$(port stdout)" &
stdout_relay=$!
$busybox cat /run/stderr >"$(port stderr)" &
stderr_relay=$!

ulimit -n 65536
(cd "$cwd" && with_command exec $busybox env -i) </dev/null >/run/stdout 2>/run/stderr
status=$?

# Whatever the command left running would keep its output open.
for process in /proc/[0-9]*; do
  case ${process#/proc/} in
    1 | "$stdout_relay" | "$stderr_relay") ;;
    *) kill -9 "${process#/proc/}" 2>/dev/null ;;
  esac
done
wait
echo "$status" >"$(port status)"
$busybox reboot -f
