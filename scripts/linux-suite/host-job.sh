# The second half of the emulated host's init. Descriptors 5 to 8 are the ports that host-init.sh opened.
. /run/job
busybox=/run/busybox

# A port takes short writes and cannot be reopened, which ordinary programs do not expect, so they get pipes.
$busybox mkfifo /run/stdout /run/stderr /run/channel-in /run/channel-out
$busybox cat /run/stdout >&6 &
stdout_relay=$!
$busybox cat /run/stderr >&7 &
stderr_relay=$!
$busybox cat <&8 >/run/channel-in &
$busybox cat /run/channel-out >&8 &

ulimit -n 65536
(cd "$cwd" && with_command exec $busybox env -i 5>&- 6>&- 7>&- 8>&-) \
  </dev/null >/run/stdout 2>/run/stderr 3</run/channel-in 4>/run/channel-out
status=$?

# Whatever the command left running would keep its output open.
for process in /proc/[0-9]*; do
  case ${process#/proc/} in
    1 | "$stdout_relay" | "$stderr_relay") ;;
    *) kill -9 "${process#/proc/}" 2>/dev/null ;;
  esac
done
wait "$stdout_relay" "$stderr_relay"
echo "$status" >&5
$busybox reboot -n -f
