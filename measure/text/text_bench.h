// Times the modes side by side on real requests about a real document, which is prefilled once.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "measure/storage.h"
#include "measure/text/document.h"

namespace sfi {

// Two tokens whose log-probabilities are this close may change places through rounding alone.
inline constexpr double kNearTieNats = 0.05;

struct TextBenchSettings {
  std::vector<TextTask> tasks{kTextTasks.begin(), kTextTasks.end()};
  std::vector<Mode> modes;  // `dense` is the first
  std::vector<int64_t> batches;
  int32_t max_tokens = 0;
  int repeats = 1;
  bool separate_documents = false;  // each member of a batch then has KV of its own
};

struct TextAnswer {
  std::vector<Token> request;  // what follows the document in the prompt
  std::string text;
  std::vector<Token> tokens;
  bool is_done = false;
  // Where it first leaves dense's answer, and by how many nats dense preferred its own token there.
  std::optional<int64_t> differs_at;
  double dense_lead = 0;

  bool is_near_tie() const { return differs_at && dense_lead < kNearTieNats; }
};

// One task in one mode. The counts are over all repeats.
struct TextRow {
  TextTask task = TextTask::quote;
  Mode mode = Mode::dense;
  int64_t batch = 1;
  std::optional<int32_t> recall;  // in sfi mode: the option, or 0 if the sketches do not fit

  std::vector<double> tokens_per_second;  // of each repeat
  std::vector<TextAnswer> answers;        // [repeat][request][member]
  // These leave out each answer's first token, which the prompt's last rows give.
  int64_t num_tokens = 0;
  int64_t num_slow_steps = 0;
  int64_t num_drafted = 0, num_accepted = 0, num_copied = 0;
  int64_t disk_bytes = 0;
  std::optional<double> allowed_gain;  // in exact mode: see draft_limit.h
};

struct SparsePrefill {
  double share_read = 0;
  double dense_seconds = 0;  // for the same rows, from dense chunks at sample positions
};

// One document in one Storage.
struct TextRun {
  Storage storage;
  std::vector<Token> document;
  int64_t context = 0;
  // Of the document's first copy.
  int64_t cached_tokens = 0;
  double prefill_seconds = 0;
  double prefill_flops = 0;
  std::optional<SparsePrefill> sparse;
  std::vector<TextRow> rows;
};

// Refuses, before the prefill, requests that the engine could not run at once.
TextRun run_text_bench(Engine& engine, const HeldModel& held, const ServedModel& model,
                       const BenchDocument& document, const TextBenchSettings& settings);

}  // namespace sfi
