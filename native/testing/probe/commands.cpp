#include "testing/probe/commands.hpp"

#include <initializer_list>

namespace vmfork::probe {
namespace {

constexpr uint64_t kMaxReadBytes = 264;
constexpr uint64_t kFloodChunkBytes = 64;

enum class Refusal : uint8_t {
  UnknownCommand = 1,
  OutsideArena,
  NoBalloon,
  NoWriter,
  OutsideDisk,
  DiskFailed
};

// lib/testing/script.ts writes these.
struct ScriptStep {
  enum Kind : uint8_t { Read, Write, DiskRead, DiskWrite };
  static constexpr uint64_t kBytes = 8;

  uint64_t page;
  uint32_t count;
  Kind kind;
};

uint64_t smaller(uint64_t first, uint64_t second) {
  return first < second ? first : second;
}

// One step of one command. A range is the first two arguments: the offset, and the length plus one
// or zero for the rest of the arena or disk.
class Step {
 public:
  Step(State& state, Machine& machine)
      : machine_(machine),
        request_(state.inbox.request()),
        progress_(state.progress),
        outbox_(state.outbox),
        writer_(state.writer),
        offset_(argument(0)),
        length_(argument(1) == 0 ? machine.arenaBytes() - offset_ : argument(1) - 1) {}

  Activity run() {
    switch (request_.letter) {
      case 'p':
        return reply({});
      case 'i':
        return reply({machine_.arenaBytes(), machine_.cpuCount()});
      case 'f':
        return inRange(8, &Step::fill);
      case 'c':
        return inRange(8, &Step::checksum);
      case 'r':
        return inRange(4, &Step::read);
      case 't':
        return inRange(kPageBytes, &Step::touch);
      case 'y':
        return inRange(ScriptStep::kBytes, &Step::replay);
      case 'd':
        return inRange(kPageBytes, &Step::discard);
      case 'w':
        return inRange(kPageBytes, &Step::startWriter);
      case 'W':
        return onDisk(&Step::writeDisk);
      case 'C':
        return onDisk(&Step::checksumDisk);
      case 'R':
        return onDisk(&Step::readDisk);
      case 'T':
        return onDisk(&Step::tileDisk);
      case 's':
        return stopWriter();
      case 'v':
        return verifyWriter();
      case 'g':
        return writer_.hold(machine_) ? reply({writer_.takeLongestGap() / 1000}) : Activity::Idle;
      case 'o':
        return flood();
      case 'q':
        machine_.reboot();
        return Activity::Idle;
      default:
        return refuse(Refusal::UnknownCommand);
    }
  }

 private:
  Activity fill() {
    if (progress_.done >= length_) return reply({elapsedMicroseconds()});
    const uint64_t bytes = bytesLeftInPage();
    fillWords(machine_.writable(cursor()), bytes, cursor(), static_cast<uint32_t>(argument(2)));
    progress_.done += bytes + skippedPages(3) * kPageBytes;
    return Activity::Busy;
  }

  Activity checksum() {
    if (progress_.done == length_) return reply({progress_.checksum.sum, progress_.checksum.parity});
    const uint64_t bytes = bytesLeftInPage();
    checksumWords(machine_.readable(cursor()), bytes, cursor(), progress_.checksum);
    progress_.done += bytes;
    return Activity::Busy;
  }

  Activity read() {
    if (length_ > kMaxReadBytes) return refuse(Refusal::UnknownCommand);
    outbox_.beginReply(request_);
    for (uint64_t done = 0; done < length_; done += 4) outbox_.putNumber(*machine_.readable(offset_ + done));
    return finish();
  }

  // After the range: whether to write, the pages to skip, the shuffle's seed plus one, the page limit plus
  // one.
  Activity touch() {
    const uint64_t stride = skippedPages(3) + 1;
    const auto count = static_cast<uint32_t>((length_ / kPageBytes + stride - 1) / stride);
    if (progress_.done == smaller(count, argument(5) - 1))
      return reply({elapsedMicroseconds(), progress_.done});
    auto index = static_cast<uint32_t>(progress_.done++);
    if (argument(4) != 0) index = shuffled(index, count, static_cast<uint32_t>(argument(4) - 1));
    touchPage(offset_ + index * stride * kPageBytes, argument(2) != 0);
    return Activity::Busy;
  }

  // Gives the page's first word as it was.
  uint32_t touchPage(uint64_t offset, bool writes) {
    // One instruction, so that the page takes a write fault and no read fault before it.
    if (writes) return __atomic_fetch_add(machine_.writable(offset), kGolden, __ATOMIC_RELAXED);
    return *static_cast<const volatile uint32_t*>(machine_.readable(offset));
  }

  // The range holds the script. After it: the disk.
  Activity replay() {
    if (progress_.done == length_) return reply({elapsedMicroseconds(), progress_.checksum.sum});
    const uint32_t* words = machine_.readable(cursor());
    const ScriptStep step{words[0], words[1] >> 2, static_cast<ScriptStep::Kind>(words[1] & 3)};
    if (progress_.part >= step.count) {
      progress_.done += ScriptStep::kBytes;
      progress_.part = 0;
      return Activity::Busy;
    }
    const uint64_t offset = (step.page + progress_.part) * kPageBytes;
    if (step.kind >= ScriptStep::DiskRead) return replayRequest(step, offset);
    if (offset >= machine_.arenaBytes()) return refuse(Refusal::OutsideArena);
    progress_.checksum.sum += touchPage(offset, step.kind == ScriptStep::Write);
    ++progress_.part;
    return Activity::Busy;
  }

  Activity replayRequest(const ScriptStep& step, uint64_t offset) {
    const uint64_t bytes = smaller((step.count - progress_.part) * kPageBytes, kTileBytes);
    if (machine_.arenaBytes() < kTileBytes) return refuse(Refusal::OutsideArena);
    if (offset + bytes > diskBytes(argument(2))) return refuse(Refusal::OutsideDisk, diskBytes(argument(2)));
    progress_.part += bytes / kPageBytes;
    return transferTile(step.kind == ScriptStep::DiskRead ? Transfer::FromDisk : Transfer::ToDisk, offset,
                        bytes);
  }

  Activity discard() {
    if (!machine_.hasBalloon()) return refuse(Refusal::NoBalloon);
    if (progress_.done == length_) return reply({});
    // Aligned pieces never straddle the two memory regions.
    const uint64_t bytes = smaller(length_ - progress_.done, kMaxDiscardBytes - cursor() % kMaxDiscardBytes);
    machine_.discard(cursor(), bytes);
    progress_.done += bytes;
    return Activity::Busy;
  }

  // After the range: the disk, the seed, and the shuffle's seed plus one. These two are never inlined, or
  // their page of stack would cost every command a fault after a restore.
  [[gnu::noinline]] Activity writeDisk() {
    if (progress_.done == length_) return reply({});
    uint32_t page[kPageBytes / 4];
    fillWords(page, kPageBytes, diskCursor(), static_cast<uint32_t>(argument(3)));
    return transferPage(Transfer::ToDisk, page) ? Activity::Busy : refuse(Refusal::DiskFailed);
  }

  [[gnu::noinline]] Activity checksumDisk() {
    if (progress_.done == length_) return reply({progress_.checksum.sum, progress_.checksum.parity});
    uint32_t page[kPageBytes / 4];
    const uint64_t offset = diskCursor();
    if (!transferPage(Transfer::FromDisk, page)) return refuse(Refusal::DiskFailed);
    checksumWords(page, kPageBytes, offset, progress_.checksum);
    return Activity::Busy;
  }

  // The device itself writes the arena, at the same offset.
  Activity readDisk() {
    if (!fitsIn(machine_.arenaBytes(), kPageBytes)) return refuse(Refusal::OutsideArena);
    if (progress_.done == length_) return reply({});
    const bool wasRead = transferPage(Transfer::FromDisk, machine_.writable(diskCursor()));
    return wasRead ? Activity::Busy : refuse(Refusal::DiskFailed);
  }

  Activity tileDisk() {
    if (machine_.arenaBytes() < kTileBytes) return refuse(Refusal::OutsideArena);
    if (length_ - progress_.done < kTileBytes) return reply({});
    const uint64_t offset = cursor();
    progress_.done += kTileBytes;
    return transferTile(Transfer::ToDisk, offset, kTileBytes);
  }

  Activity transferTile(Transfer transfer, uint64_t offset, uint64_t bytes) {
    const auto disk = static_cast<uint32_t>(argument(2));
    const bool wasMoved = machine_.transferTile(transfer, disk, offset, static_cast<uint32_t>(bytes));
    return wasMoved ? Activity::Busy : refuse(Refusal::DiskFailed);
  }

  bool transferPage(Transfer transfer, uint32_t* page) {
    const uint64_t offset = diskCursor();
    progress_.done += kPageBytes;
    return machine_.transferPage(transfer, static_cast<uint32_t>(argument(2)), offset, page);
  }

  // After the range: the disk plus one.
  Activity startWriter() {
    if (length_ == 0) return refuse(Refusal::OutsideArena);
    if (argument(2) != 0 && diskBytes(argument(2) - 1) < Writer::kDiskPages * kPageBytes) {
      return refuse(Refusal::OutsideDisk, diskBytes(argument(2) - 1));
    }
    if (!writer_.hold(machine_)) return Activity::Idle;
    writer_.start(machine_, offset_, length_ / kPageBytes, static_cast<uint32_t>(argument(2)));
    return reply({});
  }

  Activity stopWriter() {
    if (!writer_.hold(machine_)) return Activity::Idle;
    writer_.stop();
    return reply({writer_.writes()});
  }

  Activity verifyWriter() {
    if (writer_.pages() == 0) return refuse(Refusal::NoWriter);
    if (!writer_.hold(machine_)) return Activity::Idle;
    if (progress_.done == writer_.pages())
      return reply({writer_.isDiskRight(machine_) ? 1U : 0U, writer_.writes()});
    return writer_.isPageRight(machine_, progress_.done++) ? Activity::Busy : reply({0, writer_.writes()});
  }

  Activity flood() {
    const uint64_t bytes = smaller(argument(0) - progress_.done, kFloodChunkBytes);
    if (bytes == 0) return reply({});
    for (uint64_t index = 0; index < bytes; ++index) outbox_.put('.');
    progress_.done += bytes;
    return Activity::Busy;
  }

  Activity inRange(uint64_t alignment, Activity (Step::*command)()) {
    return fitsIn(machine_.arenaBytes(), alignment) ? (this->*command)() : refuse(Refusal::OutsideArena);
  }

  Activity onDisk(Activity (Step::*command)()) {
    const uint64_t bytes = diskBytes(argument(2));
    if (argument(1) == 0) length_ = bytes - offset_;
    return bytes > 0 && fitsIn(bytes, kPageBytes) ? (this->*command)() : refuse(Refusal::OutsideDisk, bytes);
  }

  uint64_t diskBytes(uint64_t disk) {
    return disk < kMaxDisks ? machine_.diskBytes(static_cast<uint32_t>(disk)) / kPageBytes * kPageBytes : 0;
  }

  bool fitsIn(uint64_t bytes, uint64_t alignment) const {
    return offset_ <= bytes && length_ <= bytes - offset_ && (offset_ | length_) % alignment == 0;
  }

  Activity reply(std::initializer_list<uint64_t> numbers) {
    outbox_.beginReply(request_);
    for (const uint64_t number : numbers) outbox_.putNumber(number);
    return finish();
  }

  Activity refuse(Refusal refusal) { return refuse(refusal, machine_.arenaBytes()); }

  Activity refuse(Refusal refusal, uint64_t availableBytes) {
    outbox_.beginReply(request_);
    outbox_.put('!');
    outbox_.putNumber(static_cast<uint64_t>(refusal));
    outbox_.putNumber(availableBytes);
    return finish();
  }

  Activity finish() {
    outbox_.endReply();
    progress_ = {};
    writer_.release(machine_);
    return Activity::Busy;
  }

  uint64_t argument(size_t index) const { return request_.arguments[index]; }
  uint64_t skippedPages(size_t index) const { return static_cast<uint32_t>(argument(index)); }
  uint64_t cursor() const { return offset_ + progress_.done; }
  uint64_t diskCursor() const {
    if (argument(4) == 0) return cursor();
    const auto index = static_cast<uint32_t>(progress_.done / kPageBytes);
    const auto count = static_cast<uint32_t>(length_ / kPageBytes);
    return offset_ + shuffled(index, count, static_cast<uint32_t>(argument(4) - 1)) * kPageBytes;
  }
  uint64_t bytesLeftInPage() const {
    return smaller(length_ - progress_.done, kPageBytes - cursor() % kPageBytes);
  }

  uint64_t elapsedMicroseconds() const {
    const uint64_t now = machine_.nanoseconds();
    return (now - smaller(now, progress_.startedAt)) / 1000;
  }

  Machine& machine_;
  const Request& request_;
  Progress& progress_;
  Outbox& outbox_;
  Writer& writer_;
  uint64_t offset_;
  uint64_t length_;
};

}  // namespace

Activity advanceCommand(State& state, Machine& machine) {
  return Step(state, machine).run();
}

}  // namespace vmfork::probe
