#pragma once

#include <map>
#include <memory>

#include "kvstore/page_store.h"

namespace sfi {

// A page of the pool that holds part of a sketch. Sequences on one decoding rank share it if they
// share the pages of the context that it describes. Every rank follows what it holds.
struct SketchPage {
  struct Progress {
    PageId page = -1;  // a page that is lost and computed again has a new id
    int64_t num_layers = 0;
  };

  int64_t offset = 0;                    // on the decoding rank
  std::map<int32_t, Progress> progress;  // by index, of the context's pages whose sketch ends here
};

// A rank's sketch pages, by the ids that rank 0 gives them. It must outlive them.
class SketchPages {
 public:
  explicit SketchPages(PageStore& store) : store_(store) {}

  // The page takes room in the pool if it `is_here`, until its last holder lets it go.
  std::shared_ptr<SketchPage> hold(int64_t id, bool is_here) {
    if (const auto found = held_.find(id); found != held_.end()) return found->second.lock();
    const auto release = [this, id, is_here](const SketchPage* page) {
      if (is_here) store_.give_back_working_page(page->offset);
      held_.erase(id);
      delete page;
    };
    const std::shared_ptr<SketchPage> page(new SketchPage{is_here ? store_.take_working_page() : 0},
                                           release);
    held_[id] = page;
    return page;
  }

 private:
  PageStore& store_;
  std::map<int64_t, std::weak_ptr<SketchPage>> held_;
};

}  // namespace sfi
