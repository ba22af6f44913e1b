#pragma once

#include "uffd/guest.hpp"

namespace vmfork {

// A private, copy-on-write copy of part of an image in our own address space.
class View {
 public:
  // Filled page by page, as a guest is.
  View(Engine& engine, ImagePtr image, PageRange pages, GuestOptions options)
      : mapping_(bytesIn(pages.count)) {
    const Layout::Region region{reinterpret_cast<Address>(mapping_.data()), pages};
    Userfault userfault = Userfault::create();
    userfault.watch(region.addresses(), Userfault::Faults::Missing);
    options.tracksWrites = false;
    guest_ = Guest::start(engine, engine.processes.get(::getpid()), std::move(userfault), Layout({region}),
                          std::move(image), options);
  }

  // Shares its clean pages with every other view of the flat file.
  View(const File& flat, PageRange pages) : mapping_(bytesIn(pages.count), flat.fd(), bytesIn(pages.first)) {}

  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() {
    if (guest_) guest_->close();
  }

  const Mapping& mapping() const { return mapping_; }
  // Null for a mapped view.
  const std::shared_ptr<Guest>& guest() const { return guest_; }

 private:
  Mapping mapping_;
  std::shared_ptr<Guest> guest_;
};

}  // namespace vmfork
