// What a template's build runs in its guest. A client's text is always an argument, and never part of a script.

/** A login shell's profile replaces PATH, which would lose the image's. This takes it back without a fork. */
const keepPath = `if [ -n "$BASH_VERSION" ] && [ -r /proc/$$/environ ]; then
  while IFS= read -r -d "" vmfork_entry; do
    case $vmfork_entry in PATH=*) PATH=\${vmfork_entry#PATH=} ;; esac
  done </proc/$$/environ
  unset vmfork_entry
fi`;

/** Images differ in their tools for accounts, so it writes the files itself. sudo may be installed later. */
const addAccount = `mkdir -p /etc/sudoers.d /etc/profile.d /home
[ -s /etc/passwd ] || echo root:x:0:0:root:/root:/bin/sh >/etc/passwd
[ -s /etc/group ] || echo root:x:0: >/etc/group
taken=' ' known= gid=
while IFS=: read -r name _ id _ || [ -n "$name" ]; do
  taken="$taken$id "
  [ "$name" != "$1" ] || known=yes
done </etc/passwd
while IFS=: read -r name _ id _ || [ -n "$name" ]; do
  taken="$taken$id "
  [ "$name" != "$1" ] || gid=$id
done </etc/group
shell=/bin/bash
[ -x $shell ] || shell=/bin/sh
if [ -z "$known" ]; then
  id=1000
  while case $taken in *" $id "*) true ;; *) false ;; esac; do id=$((id + 1)); done
  append() { [ -z "$(tail -c 1 "$1")" ] || echo >>"$1"; echo "$2" >>"$1"; }
  [ -n "$gid" ] || append /etc/group "$1:x:$id:"
  append /etc/passwd "$1:x:$id:\${gid:-$id}::/home/$1:$shell"
  [ ! -f /etc/shadow ] || append /etc/shadow "$1:*:1::::::"
  [ -e "/home/$1" ] || [ ! -d /etc/skel ] || cp -R /etc/skel "/home/$1"
  mkdir -p "/home/$1"
  chown -R "$id:\${gid:-$id}" "/home/$1"
fi
if [ -z "$known" ] || [ "$1" = user ]; then
  echo "\\"$1\\" ALL=(ALL:ALL) NOPASSWD: ALL" >>/etc/sudoers.d/vmfork
  chmod 440 /etc/sudoers.d/vmfork
fi
printf '%s\\n' "$2" >/etc/profile.d/00-vmfork-path.sh`;

const inShell = 'if [ -x /bin/bash ]; then exec /bin/bash -l -c "$1"; fi; exec /bin/sh -c "$1"';

/** E2B lets a start command end well and leave nothing running, which vmfork's services may not. */
const asService = `(${inShell}) && exec sleep 2147483647`;

export function accountCommand(name: string): string[] {
  return ['/bin/sh', '-ec', addAccount, 'sh', name, keepPath];
}

export function shellCommand(command: string): string[] {
  return ['/bin/sh', '-c', inShell, 'sh', command];
}

export function serviceCommand(command: string): string[] {
  return ['/bin/sh', '-c', asService, 'sh', command];
}

/** The SDKs' wait for a port needs `ss`, which few images have, and vmfork can try the port itself. */
export function readyCheck(command: string): string[] | { port: number } {
  const port = Number(/^\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]$/.exec(command)?.[1]);
  return port >= 1 && port <= 65_535 ? { port } : shellCommand(command);
}
