// Prefill attention through a vendor's library, for the pages that need no mask.
//
// A prefill's rows are taken in runs of kPageTokens. The library attends over the leading pages
// that all of a run's rows see whole, and the built-in kernel over the rest. So the library needs
// no causal mask, and it does not matter which pages lie on other ranks.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/cuda/kernels.h"

namespace sfi::cuda {

// The library is absent, lacks what is needed, or is wrong.
struct LibraryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A library is given "entries": a run's queries, and some of its pages.
struct LibraryShape {
  static constexpr int kTablePages = 4096;  // the most in an entry

  HeadShape heads;
  int batch = 0;  // entries in a call

  constexpr int run_queries() const { return kPageTokens * heads.group_size(); }
  constexpr int64_t entry_queries() const { return int64_t{run_queries()} * heads.num_kv_heads; }
  // One layer of a page. A page's number in a table is its offset divided by this.
  constexpr int64_t block_size() const { return heads.key_size() * 2 * kPageTokens; }
  // Each call's lengths start at a multiple of 16 bytes.
  constexpr int lengths_size() const { return (batch + 3) / 4 * 4; }
  constexpr int64_t length_index(int64_t entry) const {
    return entry / batch * lengths_size() + entry % batch;
  }
};

struct LibraryEntries {
  int32_t* num_queries = nullptr;  // [length_index]: of each KV head. Zero if it has no tokens.
  int32_t* num_tokens = nullptr;   // [length_index]
  int32_t* tables = nullptr;       // [entry][kTablePages]
  Bf16* queries = nullptr;         // [entry][KV head][run_queries][head_dim]
  Bf16* outputs = nullptr;         // the same
  float* lse = nullptr;            // [entry][KV head][run_queries]
};

// One library, made ready for one LibraryShape.
class AttentionBackEnd {
 public:
  virtual ~AttentionBackEnd() = default;

  virtual std::string name() const = 0;
  // Queues the first `batch` entries.
  virtual void attend(const LibraryEntries& entries, const Bf16* kv, float scale) = 0;
};

// Throws LibraryError.
std::unique_ptr<AttentionBackEnd> open_cudnn(Device& device, cudaStream_t stream,
                                             const LibraryShape& shape);

struct LibraryRun {
  int32_t first_row, num_rows;  // in AttentionArgs::rows
  int32_t num_pages;            // that the library takes, from the group's first
};

// What the library does of one attention call.
struct LibraryWork {
  LibraryShape shape;
  int num_splits = 0;             // entries for each run; zero if the library does nothing
  int32_t* first_runs = nullptr;  // [group]
  LibraryRun* runs = nullptr;
  LibraryEntries entries;

  // The run of one of a group's queries; negative if the library has no part in that group.
  constexpr int run_of(int group_index, const AttentionGroup& group, int query) const {
    if (num_splits == 0 || group.num_runs() == 0) return -1;
    return first_runs[group_index] + query / shape.run_queries();
  }
};

// Fills the tables and the queries of `num_entries`, of which those past the last run are empty.
void list_entries(const Context& context, const AttentionArgs& args, const LibraryWork& work,
                  int64_t num_entries);

class LibraryAttention {
 public:
  LibraryAttention(Device& device, const LibraryShape& shape,
                   std::unique_ptr<AttentionBackEnd> back_end)
      : shape_(shape), back_end_(std::move(back_end)), memory_(device) {}

  std::string name() const { return back_end_->name(); }
  bool is_for(const HeadShape& heads) const { return heads == shape_.heads; }

  // Queues the library's share. The result is valid until the next call.
  LibraryWork start(const Context& context, const AttentionArgs& args);

 private:
  LibraryShape shape_;
  std::unique_ptr<AttentionBackEnd> back_end_;
  DeviceArray<std::byte> memory_;
};

// Loads a library for heads with bf16 KV, and compares it with the built-in kernel on this GPU.
// Throws LibraryError if it is not to be used.
std::unique_ptr<LibraryAttention> open_library_attention(Device& device, const Context& context,
                                                         const HeadShape& heads);

}  // namespace sfi::cuda
