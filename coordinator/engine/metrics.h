#pragma once

#include <memory>
#include <string>
#include <vector>

#include "coordinator/engine/listener.h"

namespace sfi {

struct RankStatus {
  ByTier num_pages, capacity;
  int64_t num_decoding = 0;  // sequences
};

// A snapshot of the engine after its latest round.
struct EngineStatus {
  int64_t num_waiting = 0;  // sequences
  int64_t num_running = 0;
  int64_t num_evictions = 0;
  int64_t num_idle_pages = 0;  // on all ranks
  std::vector<RankStatus> ranks;
};

// The engine's Prometheus metrics. They are thread-safe.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  // `seconds` is since the sequence's last token, or since it was submitted.
  void count_token(const GeneratedToken& token, bool is_first, double seconds);
  void count_prefill(int64_t num_tokens);
  void count_draft();
  void count_cached(int64_t num_tokens);
  void count_traffic(const Traffic& traffic);
  void count_reads(const ColdReads& reads);
  void count_recoveries(int64_t num_sequences);
  void count_ending(Ending ending);

  std::string as_text(const EngineStatus& status) const;

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace sfi
