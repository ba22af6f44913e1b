#pragma once

#include <memory>

#include "os/outcome.hpp"
#include "pages/layer-index.hpp"

namespace vmfork {

// Fills in the file of a layer that lies elsewhere. Any thread may call it, and no call may wait.
class LayerFetcher {
 public:
  virtual ~LayerFetcher() = default;

  // Once true, it stays so for as long as the layer is open.
  virtual bool has(Slot first, uint32_t count) const = 0;
  // Calls `done` once, on any thread: when the file has those slots, or at its deadline.
  virtual void fetch(Slot first, uint32_t count, Outcome::Listener done) = 0;
};

// A read's answer "not here yet". Only a reader that somebody waits for goes on to fetch, and then reads
// again.
class NotFetched : public Error {
 public:
  NotFetched(std::shared_ptr<LayerFetcher> fetcher, Slot first, uint32_t count)
      : Error("NOT_FOUND", "A page of a layer is not on this host yet."),
        fetcher_(std::move(fetcher)),
        first_(first),
        count_(count) {}

  void fetch(Outcome::Listener done) const { fetcher_->fetch(first_, count_, std::move(done)); }

 private:
  std::shared_ptr<LayerFetcher> fetcher_;
  Slot first_;
  uint32_t count_;
};

}  // namespace vmfork
