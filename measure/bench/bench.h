// Times prefill and decoding through the engine that serves requests.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "measure/bench/mix.h"
#include "measure/bench/time_split.h"
#include "measure/instruments.h"
#include "measure/storage.h"

namespace sfi {

struct BenchSettings {
  std::vector<int64_t> prefill_tokens{512};
  std::vector<int64_t> contexts{8192};
  std::vector<int64_t> batches{1};  // 0 is as many as fit on the device
  std::vector<Mode> modes{Mode::dense, Mode::sfi};
  std::vector<WeightType> weight_types{WeightType::stored};
  std::vector<KvType> kv_types{KvType::bf16};
  std::vector<std::string> tiers{"device"};  // "host" or "disk" holds 90% of the KV
  KvSizes sizes;                             // with "device"
  SfiOptions options;
  int32_t gap = 24;  // 0 leaves slow steps to the trigger
  int32_t decode_tokens = 48;
  // The chance that exact mode accepts a draft. It is scripted, since the prompts are random.
  float acceptance = 0.9F;
  int repeats = 3;
  bool synthetic = true;
  MixSettings mix;
  bool splits_time = false;

  // The tokens to time, rounded up to whole cycles of fast steps and a slow step. Two more are
  // generated: one by the prefill, and one at the end so that the last slow step refreshes too.
  int32_t timed_tokens() const {
    return static_cast<int32_t>(round_up(decode_tokens, std::max(gap, 1)));
  }
};

struct BenchRow {
  bool is_prefill = false;
  Mode mode = Mode::dense;
  int64_t context = 0;
  int64_t batch = 1;
  std::string tier = "device";
  Storage storage;
  bool lacks_sketch = false;  // it runs without recall, since the batch's sketches do not fit

  int64_t tokens = 0;           // timed, in one repeat
  std::vector<double> seconds;  // of each repeat
  // For each repeat, the mean of those measured just before and just after it.
  std::vector<MachineLimits> limits;
  double gap = 1;                      // tokens for each slow step
  std::optional<double> allowed_gain;  // in exact mode: see draft_limit.h
  // The fewest bytes read and operations that the work needs, over all ranks.
  double bytes = 0;
  double flops = 0;
  Traffic traffic;
  int64_t kv_bytes = 0;  // of the contexts
  // The last repeat's timed slow steps: their number per sequence, and the bytes read from disk.
  int64_t num_slow_steps = 0;
  int64_t disk_bytes = 0;
  std::vector<double> slow_seconds;  // of each repeat; with their gathers, if they streamed
  std::vector<double> fast_seconds;  // of each fast step in sfi mode
  std::vector<TimeSplit> splits;     // by rank, from one more repeat
};

// In bench_rows.cpp.
std::vector<BenchRow> list_rows(const BenchSettings& settings, ModelConfig config,
                                const Mesh& mesh);
SequenceSettings settings_for(const BenchRow& row, const BenchSettings& settings);

// Measures `rows`. A row whose batch does not fit in the pools is refused before any row with the
// same Storage is run.
void run_bench(const RunEngine& run_engine, const Checkpoint& checkpoint,
               const BenchSettings& settings, std::span<BenchRow> rows);

}  // namespace sfi
