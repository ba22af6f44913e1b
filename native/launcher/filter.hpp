#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>

namespace vmfork::launcher {

// A sendmsg with just these flags passes the filter, since nobody listens before the launcher's own.
constexpr int kUnfilteredSend = MSG_EOR | MSG_NOSIGNAL;

// Has three calls wait for a notifier: the sendmsg of the userfaultfd handshake, a discard, and a munmap that
// is large enough to be guest memory. All others go ahead. Returns the notifier's descriptor, or -1.
inline int installFilter() {
  constexpr uint32_t kWaitKillable = 1U << 5;  // SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, from Linux 5.19
  constexpr uint32_t kFlags =
      SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW | kWaitKillable;
  constexpr uint8_t kNotify = 12;
  constexpr uint8_t kAllow = 13;
  constexpr uint32_t kSecond = offsetof(seccomp_data, args[1]);
  constexpr uint32_t kThird = offsetof(seccomp_data, args[2]);

  std::array<sock_filter, kAllow + 1> program{};
  uint8_t next = 0;
  const auto load = [&](uint32_t offset) { program[next++] = {BPF_LD | BPF_W | BPF_ABS, 0, 0, offset}; };
  // Targets are positions in the program, and zero is the next one.
  const auto jump = [&](uint16_t test, uint32_t value, uint8_t ifTrue, uint8_t ifFalse) {
    const auto distance = [&](uint8_t to) { return static_cast<uint8_t>(to == 0 ? 0 : to - next - 1); };
    program[next] = {static_cast<uint16_t>(BPF_JMP | test), distance(ifTrue), distance(ifFalse), value};
    ++next;
  };
  program[kNotify] = {BPF_RET, 0, 0, SECCOMP_RET_USER_NOTIF};
  program[kAllow] = {BPF_RET, 0, 0, SECCOMP_RET_ALLOW};

  load(offsetof(seccomp_data, nr));
  jump(BPF_JEQ, SYS_sendmsg, 0, 4);
  load(kThird);
  jump(BPF_JEQ, kUnfilteredSend, kAllow, kNotify);
  jump(BPF_JEQ, SYS_madvise, 0, 7);
  load(kThird);
  jump(BPF_JEQ, MADV_DONTNEED, kNotify, kAllow);
  jump(BPF_JEQ, SYS_munmap, 0, kAllow);
  load(kSecond);
  jump(BPF_JGE, 1U << 20, kNotify, 0);
  load(kSecond + sizeof(uint32_t));
  jump(BPF_JEQ, 0, kAllow, kNotify);

  const sock_fprog filter{program.size(), program.data()};
  const auto install = [&] {
    return static_cast<int>(::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, kFlags, &filter));
  };
  const int fd = install();
  // Without privilege, a filter takes this promise. Firecracker makes it too, for its own.
  return fd < 0 && errno == EACCES && ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 ? install() : fd;
}

}  // namespace vmfork::launcher
