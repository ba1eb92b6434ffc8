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
  std::vector<std::string> tiers{"device"};  // any other holds nine tenths of the KV
  KvSizes sizes;                             // with "device"
  SfiOptions options;
  int32_t gap = 24;  // 0 leaves slow steps to the trigger
  int32_t decode_tokens = 48;
  // Of each draft in exact mode: on random input, the true one means nothing.
  float acceptance = 0.9F;
  int repeats = 3;
  bool synthetic = true;
  MixSettings mix;
  bool splits_time = false;

  // With a fixed gap, whole cycles of fast steps and a slow step are timed. One token before them
  // comes from the prefill, and one after makes the last slow step refresh as the others do.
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

  int64_t tokens = 0;           // timed, in one repeat
  std::vector<double> seconds;  // of each repeat
  // For each repeat, the mean of those measured just before and just after it.
  std::vector<MachineLimits> limits;
  double gap = 1;  // tokens for each slow step
  // What the work cannot do without, on all ranks together.
  double bytes = 0;
  double flops = 0;
  Traffic traffic;
  int64_t kv_bytes = 0;  // of the contexts
  // Of the last repeat's timed slow steps: how many there were for each sequence, and what they
  // read.
  int64_t num_slow_steps = 0;
  int64_t disk_bytes = 0;
  std::vector<double> slow_seconds;  // of each repeat; with their gathers, if they streamed
  std::vector<double> fast_seconds;  // of each fast step in sfi mode
  std::vector<TimeSplit> splits;     // by rank, from one more repeat
};

// In bench_rows.cpp.
std::vector<BenchRow> list_rows(const BenchSettings& settings, ModelConfig config, int num_ranks);
SequenceSettings settings_for(const BenchRow& row, const BenchSettings& settings);

// Refuses rows that the pools cannot hold at once, before any with the same storage is run.
void run_bench(const RunEngine& run_engine, const Checkpoint& checkpoint,
               const BenchSettings& settings, std::span<BenchRow> rows);

}  // namespace sfi
