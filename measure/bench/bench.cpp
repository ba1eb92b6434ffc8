#include "measure/bench/bench.h"

#include <algorithm>
#include <numeric>

#include "common/log.h"
#include "measure/bench/draft_limit.h"
#include "measure/bench/stopwatch.h"
#include "measure/random_model.h"
#include "model/parameter_counts.h"
#include "worker/working_set.h"

namespace sfi {
namespace {

constexpr int64_t kMaxTrialBytes = 2 * kGiB;

// Measures the benchmark's rows that share one Storage, on an engine started with it.
class Bench {
 public:
  Bench(Engine& engine, const HeldModel& model, const Checkpoint& checkpoint,
        const BenchSettings& settings)
      : engine_(engine),
        model_(model),
        checkpoint_(checkpoint),
        settings_(settings),
        token_bytes_(PageLayout(model.whole).token_bytes()) {}

  void run(const std::vector<BenchRow*>& rows, const Range& repeats) {
    const SchedulerSettings& pools = engine_.settings().scheduler;
    // Bandwidth is measured on memory that the rows use anyway, so peak memory is not inflated.
    int64_t trial_bytes = 1;
    bool with_disk = false;
    for (BenchRow* row : rows) {
      if (row->batch == 0) fill_device(*row);
      check_fit(*row);
      trial_bytes = std::clamp(row->kv_bytes / engine_.mesh().size(), trial_bytes, kMaxTrialBytes);
      with_disk |= row->batch * pools.pools().pages_needed(settings_for(*row, settings_).options,
                                                           row->context) >
                   pools.memory_pages;
    }
    BenchRow warm_up{.is_prefill = true, .context = 32};  // reads the weights in
    measure(warm_up);
    MachineLimits limits = measure_limits(engine_, trial_bytes, with_disk);
    // Repeats are the outer loop, so that a busy spell on the machine does not fall on one row.
    for (int64_t repeat = repeats.first; repeat < repeats.end(); ++repeat) {
      log_info("repeat {} of {}", repeat + 1, settings_.repeats);
      for (BenchRow* row : rows) {
        const MachineLimits before = limits;
        measure(*row);
        if (settings_.splits_time && repeat + 1 == settings_.repeats) split_time(*row);
        if (row->mode == Mode::exact && repeat == 0) find_allowed_gain(*row);
        limits = measure_limits(engine_, trial_bytes, with_disk);
        row->limits.push_back(
            {{std::midpoint(before.bytes_per_second, limits.bytes_per_second),
              std::midpoint(before.flops, limits.flops)},
             std::midpoint(before.disk_bytes_per_second, limits.disk_bytes_per_second)});
      }
    }
  }

 private:
  // Traces the row in an extra run that is not timed, since tracing slows a GPU.
  void split_time(BenchRow& row) {
    BenchRow traced = row;
    for (const std::vector<TraceEvent>& events : engine_.trace([&] { measure(traced); }))
      row.splits.emplace_back(events, timed_from_, timed_to_);
  }

  void find_allowed_gain(BenchRow& row) {
    std::vector<SequenceRequest> batch(row.batch);
    for (int64_t i = 0; i < row.batch; ++i) batch[i] = request_for(row, i);
    if (const std::optional<StepTimes> times = time_steps(engine_, std::move(batch)))
      row.allowed_gain = times->gain_by_fast_steps(settings_.acceptance);
  }

  SequenceRequest request_for(const BenchRow& row, int64_t index) const {
    SequenceRequest request{.settings = settings_for(row, settings_), .starts_with_others = true};
    const int64_t vocabulary = checkpoint_.tokenizer().size();
    const bool is_synthetic = settings_.synthetic && !row.is_prefill;
    const auto num_synthetic =
        static_cast<int32_t>(is_synthetic ? row.context / kPageTokens * kPageTokens : 0);
    request.prompt =
        random_prompt(std::max<int64_t>(row.context - num_synthetic, 1), index, vocabulary);
    prepend_synthetic(request, num_synthetic);
    // Forcing the answer makes every draft right, so the script alone sets the acceptance rate.
    if (row.mode == Mode::exact) {
      request.forced = random_prompt(request.settings.max_tokens, index, vocabulary);
      request.make_drafter = scripted_drafts(
          {.acceptance = settings_.acceptance, .seed = static_cast<uint64_t>(index)});
    }
    return request;
  }

  // Picks the largest batch that fits on the device. It is sized for exact mode, so that all modes
  // get the same batch. The three extra pages allow for what admission reserves.
  void fill_device(BenchRow& row) const {
    const SchedulerSettings& scheduler = engine_.settings().scheduler;
    const PoolSize pools = scheduler.pools();
    SfiOptions largest = settings_.options;
    largest.mode = Mode::exact;
    largest.max_gap = std::max(largest.max_gap, settings_.gap);
    const int64_t length = row.context + settings_.timed_tokens() + 3 * int64_t{kPageTokens};
    const bool recalls = largest.recall > 0 && std::ranges::count(settings_.modes, Mode::sfi) > 0;
    const int64_t each = pools.pages_needed(largest, length) +
                         scheduler.sketches.num_pool_pages(recalls ? length / kPageTokens : 0);
    row.batch = std::clamp<int64_t>(pools.device_pages() / each, 1, scheduler.max_running);
    row.kv_bytes = row.batch * row.context * token_bytes_;
  }

  void check_fit(BenchRow& row) const {
    const SequenceSettings settings = settings_for(row, settings_);
    const int64_t length = row.context + 1 + settings.max_tokens;
    engine_.check_fits_pools(settings.options, length, row.batch);
    row.lacks_sketch |=
        !engine_.settings().scheduler.fits_sketches(settings.options, length, row.batch);
  }

  void measure(BenchRow& row) {
    std::vector<std::shared_ptr<Stopwatch>> watches;
    std::vector<Submission> submissions;
    submissions.reserve(row.batch);
    for (int64_t i = 0; i < row.batch; ++i) {
      submissions.push_back(
          {request_for(row, i), watches.emplace_back(std::make_shared<Stopwatch>())});
    }
    engine_.submit(std::move(submissions));
    std::vector<Outcome> outcomes;
    row.traffic = {};
    for (const auto& watch : watches) row.traffic += outcomes.emplace_back(watch->wait()).traffic;
    if (row.is_prefill) {
      count_prefill(row, outcomes.back().prefill_seconds);
      timed_from_ = watches.back()->made_at;
      timed_to_ = watches.back()->steps.back().end;
    } else {
      count_decoding(row, watches, outcomes);
    }
  }

  void count_prefill(BenchRow& row, double seconds) const {
    row.tokens = row.context;
    row.flops = prefill_flops(model_.whole, row.context);
    row.seconds.push_back(seconds);
  }

  // Timing starts at each sequence's second token, to leave out the gather after the prefill. Exact
  // mode emits several tokens at once, so there it starts at the first.
  void count_decoding(BenchRow& row, const std::vector<std::shared_ptr<Stopwatch>>& watches,
                      const std::vector<Outcome>& outcomes) {
    const bool is_exact = row.mode == Mode::exact;
    const size_t first = is_exact ? 1 : 2;  // of the timed steps
    const SfiOptions options = settings_for(row, settings_).options;
    const Candidates candidates(options, static_cast<int32_t>(row.context));
    const int64_t support = row.context - candidates.count() + candidates.num_kept;
    Clock::time_point start = Clock::time_point::max();
    Clock::time_point end;
    int64_t slow_steps = 0;
    int64_t fast_steps = 0;
    row.tokens = row.disk_bytes = 0;
    for (size_t i = 0; i < watches.size(); ++i) {
      const auto timed = std::span(watches[i]->steps).subspan(first);
      const int64_t num_slow =
          std::ranges::count_if(timed, [](const auto& step) { return step.token.slow; });
      start = std::min(start, watches[i]->steps[first - 1].end);
      end = std::max(end, timed.back().end);
      row.tokens += std::ssize(timed);
      slow_steps += num_slow;
      fast_steps += is_exact ? outcomes[i].drafted : std::ssize(timed) - num_slow;
      row.disk_bytes +=
          outcomes[i].disk_bytes * num_slow / std::max<int64_t>(outcomes[i].slow_steps - 1, 1);
    }
    const std::vector<Stopwatch::Step>& steps = watches.front()->steps;
    double& slow_seconds = row.slow_seconds.emplace_back();
    for (size_t i = 2; i < steps.size(); ++i) {
      const double seconds = seconds_between(steps[i - 1].end, steps[i].end);
      if (steps[i].token.slow) slow_seconds += seconds;
      if (!steps[i].token.slow && !is_exact) row.fast_seconds.push_back(seconds);
    }
    row.num_slow_steps = slow_steps / row.batch;

    row.gap =
        static_cast<double>(row.tokens) / static_cast<double>(std::max<int64_t>(slow_steps, 1));
    const int64_t tokens_read = slow_steps * row.context + fast_steps * support;
    const int64_t decoding_ranks =
        std::min<int64_t>(row.batch, engine_.mesh().num_groups()) * model_.split.group_size;
    const int64_t weight_passes = (slow_steps + fast_steps) / row.batch * decoding_ranks;
    const int64_t of_sketch = recalled_bytes(options, model_.whole.heads, row.context) *
                              PageLayout(model_.whole).num_lists();
    row.bytes =
        static_cast<double>(weight_passes * model_.weights.bytes_per_step() +
                            tokens_read * token_bytes_ + fast_steps * of_sketch +
                            (slow_steps + fast_steps) * state_bytes(model_.whole, row.context));
    row.seconds.push_back(seconds_between(start, end));
    timed_from_ = start;
    timed_to_ = end;
  }

  Engine& engine_;
  const HeldModel& model_;
  const Checkpoint& checkpoint_;
  const BenchSettings& settings_;
  int64_t token_bytes_;
  Clock::time_point timed_from_, timed_to_;  // in the last run
};

}  // namespace

// Rows with different Storage need different engines, which are then restarted for each repeat.
void run_bench(const RunEngine& run_engine, const Checkpoint& checkpoint,
               const BenchSettings& settings, std::span<BenchRow> rows) {
  std::vector<std::vector<BenchRow*>> groups;
  for (BenchRow& row : rows) {
    const auto group = std::ranges::find_if(
        groups, [&](const auto& others) { return others[0]->storage == row.storage; });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(&row);
  }
  const int64_t at_once = groups.size() == 1 ? settings.repeats : 1;
  for (int64_t repeat = 0; repeat < settings.repeats; repeat += at_once) {
    for (const std::vector<BenchRow*>& group : groups) {
      run_engine(group[0]->storage, [&](Engine& engine, const HeldModel& model) {
        Bench(engine, model, checkpoint, settings).run(group, {repeat, at_once});
      });
    }
  }
}

}  // namespace sfi
