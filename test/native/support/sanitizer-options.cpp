// vmfork starts a VM with an empty environment, so the sanitizers' options are linked in.
// Reports go to files, since a test may hide a child's output, or expect the child to die.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

const char* __asan_default_options() {
  return "handle_abort=1:log_path=" VMFORK_REPORTS;
}

// Beside ASan, g++'s UBSan ignores log_path. So it aborts, and ASan reports that.
const char* __ubsan_default_options() {
  return "abort_on_error=1:log_path=" VMFORK_REPORTS;
}

const char* __tsan_default_options() {
  return "halt_on_error=1:log_path=" VMFORK_REPORTS;
}
}
// NOLINTEND(bugprone-reserved-identifier)
