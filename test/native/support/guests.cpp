#include "guests.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>

namespace vmfork::test {

struct Door::Queue {
  std::mutex mutex;
  std::condition_variable arrived;
  std::deque<Arrival> arrivals;
};

Door::Door(Engine& engine, ImagePtr image, std::string path, const GuestOptions& options,
           Clock::duration handshakeTimeout)
    : path_(std::move(path)), queue_(std::make_shared<Queue>()) {
  Server::Options settings;
  settings.handshakeTimeout = handshakeTimeout;
  settings.guest = options;
  const auto listener = [queue = queue_](std::shared_ptr<Guest> guest, const Outcome::Failure& failure) {
    const std::lock_guard lock(queue->mutex);
    queue->arrivals.push_back({std::move(guest), failure ? failure->code() : "none"});
    queue->arrived.notify_one();
  };
  server_ = Server::start(engine, std::move(image), path_, settings, listener);
}

Door::Arrival Door::next() {
  std::unique_lock lock(queue_->mutex);
  if (!queue_->arrived.wait_for(lock, kPatience, [&] { return !queue_->arrivals.empty(); })) {
    return {nullptr, "nobody came"};
  }
  Arrival arrival = std::move(queue_->arrivals.front());
  queue_->arrivals.pop_front();
  return arrival;
}

void Vcpu::send(const void* data, size_t bytes) const {
  if (!sendAll(socket.get(), data, bytes)) throw Error("GUEST_GONE", "The guest takes no orders.");
}

Bytes Vcpu::reply(size_t bytes) const {
  Bytes received = filled(bytes + 1, 0xEE);
  errno = 0;
  if (!receiveAll(socket.get(), received.data(), received.size())) {
    throw errno == EAGAIN ? Error("TIMEOUT", "The guest hangs.")
                          : Error("GUEST_GONE", "The guest has ended.");
  }
  received.pop_back();
  return received;
}

void Vcpu::startReading(PageRange range) const {
  const Order order{Order::Kind::Read, bytesIn(range.first), bytesIn(range.count)};
  send(&order, sizeof order);
}

Bytes Vcpu::read(PageRange range) const {
  startReading(range);
  return reply(bytesIn(range.count));
}

void Vcpu::write(size_t offset, const Bytes& bytes) const {
  const Order order{Order::Kind::Write, offset, bytes.size()};
  send(&order, sizeof order);
  send(bytes.data(), bytes.size());
  reply(0);
}

void Vcpu::discard(PageRange range) const {
  const Order order{Order::Kind::Discard, bytesIn(range.first), bytesIn(range.count)};
  send(&order, sizeof order);
  reply(0);
}

GuestProcess::GuestProcess(const std::string& socketPath, uint32_t imagePages) {
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  std::array<Descriptor, kVcpus> theirs;
  for (int vcpu = 0; vcpu < kVcpus; ++vcpu) {
    std::array<int, 2> ends{};
    check(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
    vcpus[vcpu].socket.reset(ends[0]);
    const timeval patience{kPatience.count(), 0};
    check(::setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience), "setsockopt");
    // Moved up, so that placing one descriptor cannot close the next.
    theirs[vcpu].reset(::fcntl(Descriptor(ends[1]).get(), F_DUPFD_CLOEXEC, kFirstVcpuFd + kVcpus));
    ::posix_spawn_file_actions_adddup2(&actions, theirs[vcpu].get(), kFirstVcpuFd + vcpu);
  }
  std::array<std::string, 4> words{
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("vmfork-test-guest"), socketPath,
      std::to_string(kLowPages), std::to_string(imagePages - kLowPages)};
  const std::array<char*, 5> command{words[0].data(), words[1].data(), words[2].data(), words[3].data()};
  const int failure = ::posix_spawn(&pid_, command[0], &actions, nullptr, command.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw systemError("posix_spawn", words[0], failure);
}

GuestProcess::~GuestProcess() {
  kill();
  ::waitpid(pid_, nullptr, 0);
}

void GuestProcess::kill() const {
  ::kill(pid_, SIGKILL);
}

Machine::Machine(Door& door, Bytes contents)
    : expected(std::move(contents)), process(door.path(), expected.size() / kPageBytes) {
  Door::Arrival arrival = door.next();
  if (!arrival.guest) throw std::runtime_error("The guest was not served: " + arrival.code);
  guest = std::move(arrival.guest);
}

void Machine::writeAt(size_t offset, const Bytes& bytes) {
  process.vcpus[0].write(offset, bytes);
  overwrite(expected, offset, bytes);
}

void Machine::discard(PageRange range) {
  process.vcpus[0].discard(range);
  overwrite(expected, bytesIn(range.first), zeroPages(range.count));
}

testing::AssertionResult Machine::reads(PageRange range) const {
  return sameBytes(process.vcpus[0].read(range), slice(expected, range)) << ", from page " << range.first;
}

void EngineTest::SetUp() {
  const Mapping page(kPageBytes);
  bool protects = false;
  codeOf([&] {
    protects = Userfault::create().watch({reinterpret_cast<Address>(page.data()), kPageBytes},
                                         Userfault::Faults::Writes);
  });
  if (!protects) GTEST_SKIP() << "This process has no userfaultfd that can write-protect.";
}

std::unique_ptr<Machine> EngineTest::start(ImagePtr from, const Bytes& contents,
                                           const GuestOptions& options) {
  Door door(engine, std::move(from), scratch.newPath(), options);
  return std::make_unique<Machine>(door, contents);
}

ImagePtr EngineTest::freeze(Machine& machine) {
  return machine.guest->freeze(LayerTarget::unnamed(scratch.directory()));
}

testing::AssertionResult EngineTest::drainsTo(const ImagePtr& capture, const Bytes& expected) {
  const auto haste = capture->hurry(engine.scheduler);
  const std::string code = await(capture->settled());
  if (code != "none") return testing::AssertionFailure() << "the drain ended with: " << code;
  return sameBytes(contentsOf(*capture), expected);
}

size_t openDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

bool comesToRest() {
  // A thread that spins gets far more than a hundredth of a core, however loaded the machine is.
  return eventually([] {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    return std::clock() - before < 3 * CLOCKS_PER_SEC / 1000;
  });
}

}  // namespace vmfork::test
