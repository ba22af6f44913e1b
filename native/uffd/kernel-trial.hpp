#pragma once

namespace vmfork {

// Tries, in our own memory, all that shared memory asks of the kernel. Throws SHARING_UNAVAILABLE for what it
// lacks. Linux 6.1 accepts the registration, so no look at features would do.
void tryKernelSharing();

}  // namespace vmfork
