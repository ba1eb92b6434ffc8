#include "measure/bench/mix.h"

#include <cmath>

#include "common/random.h"
#include "measure/bench/stopwatch.h"
#include "measure/instruments.h"
#include "measure/random_model.h"

namespace sfi {
namespace {

constexpr int64_t kLongTokens = 8192;

// Prefills of `kLongTokens` after the same context, one after another until it is destroyed.
class LongLoad {
 public:
  LongLoad(Engine& engine, SequenceRequest request)
      : engine_(engine), request_(std::move(request)) {
    start();
  }
  LongLoad(const LongLoad&) = delete;
  LongLoad& operator=(const LongLoad&) = delete;
  ~LongLoad() { engine_.cancel(ids_); }

  // Sleeps, and starts the next prefill when one has ended.
  void keep_up_until(const std::function<bool()>& done) {
    while (!done()) {
      if (watch_->has_ended()) start();
      std::this_thread::sleep_for(Seconds(0.002));
    }
  }

  int64_t num_prefilled() const {
    return (num_started_ - 1) * kLongTokens +
           std::max<int64_t>(watch_->prefilled_tokens - request_.plugin.supplied_tokens, 0);
  }

 private:
  void start() {
    watch_ = std::make_shared<Stopwatch>();
    ids_ = engine_.submit({{request_, watch_}});
    ++num_started_;
  }

  Engine& engine_;
  SequenceRequest request_;
  std::shared_ptr<Stopwatch> watch_;
  std::vector<SequenceId> ids_;
  int64_t num_started_ = 0;
};

}  // namespace

MixResult run_mix(Engine& engine, const Checkpoint& checkpoint, const SfiOptions& options,
                  const MixSettings& settings) {
  const int64_t num_tokens = checkpoint.tokenizer().size();
  const auto context = static_cast<int32_t>(round_up(settings.context, kPageTokens));
  SequenceRequest prefill{random_prompt(kLongTokens, 0, num_tokens),
                          {.options = options, .max_tokens = 1}};
  prepend_synthetic(prefill, context);
  LongLoad load(engine, std::move(prefill));
  load.keep_up_until([&] { return load.num_prefilled() > 0; });
  const int64_t prefilled_before = load.num_prefilled();

  // Arrivals are a Poisson process, which does not wait for answers.
  const Clock::time_point start = Clock::now();
  std::vector<std::shared_ptr<Stopwatch>> watches;
  double arrival = 0;
  for (int64_t i = 0; i < settings.num_short; ++i) {
    arrival -= settings.interval * std::log(random_unit(0, i));
    load.keep_up_until([&] { return seconds_since(start) >= arrival; });
    SequenceRequest request{
        .prompt = random_prompt(settings.prompt_tokens, i + 1, num_tokens),
        .settings = {.options = options, .max_tokens = settings.answer_tokens, .ignore_eos = true}};
    engine.submit({{std::move(request), watches.emplace_back(std::make_shared<Stopwatch>())}});
  }
  load.keep_up_until([&] { return std::ranges::all_of(watches, &Stopwatch::has_ended); });

  MixResult result{
      .prefill_tokens_per_second =
          static_cast<double>(load.num_prefilled() - prefilled_before) / seconds_since(start),
      .first_position = context + prefilled_before % kLongTokens,
      .last_position = context + std::min(load.num_prefilled(), kLongTokens)};
  for (const auto& watch : watches) {
    watch->wait();
    result.first_token_seconds.push_back(seconds_between(watch->made_at, watch->steps.at(0).end));
    for (size_t i = 1; i < watch->steps.size(); ++i) {
      result.between_tokens_seconds.push_back(
          seconds_between(watch->steps[i - 1].end, watch->steps[i].end));
    }
  }
  return result;
}

}  // namespace sfi
