#include "measure/text/text_bench.h"

#include <algorithm>
#include <ranges>

#include "common/log.h"
#include "common/progress.h"
#include "measure/bench/draft_limit.h"
#include "measure/bench/stopwatch.h"
#include "model/parameter_counts.h"

namespace sfi {
namespace {

class PrefillWatcher : public WaitingListener {
 public:
  explicit PrefillWatcher(int64_t num_tokens)
      : bar_(std::in_place, "prefill", num_tokens, ProgressBar::Unit::tokens) {}

  void on_progress(const Progress& progress) override {
    if (bar_) bar_->update(progress.prefilled_tokens, progress.seconds_left);
  }
  bool on_token(const GeneratedToken& /*token*/) override {
    bar_.reset();
    return true;
  }

 private:
  std::optional<ProgressBar> bar_;
};

class TextBench {
 public:
  TextBench(Engine& engine, const ServedModel& model, const BenchDocument& document,
            const TextBenchSettings& settings)
      : engine_(engine), model_(model), document_(document), settings_(settings) {}

  // Refuses a batch that does not fit at once: it would run in turns, and its speed would mislead.
  void check_fit(TextRow& row) const {
    int64_t length = 0;
    for (int64_t member = 0; member < row.batch; ++member) {
      for (const TextRequest& request : document_.requests(row.task, member))
        length = std::max(length, std::ssize(request.prompt) + settings_.max_tokens);
    }
    if (length > model_.max_context) {
      refuse(
          "the document, a request and its answer take {} tokens, and the model's context "
          "holds {}: lower --context by {}",
          length, model_.max_context, length - model_.max_context);
    }
    const SfiOptions options = request_for({}, row.mode, 0).settings.options;
    engine_.check_fits_pools(options, length, settings_.separate_documents ? row.batch : 1);
    const PoolSize pools = engine_.settings().scheduler.pools();
    const int64_t shared = std::ssize(document_.tokens()) / kPageTokens / pools.num_ranks;
    if (shared + row.batch * (pools.pages_needed(options, length) - shared) > pools.pages ||
        row.batch * pools.device_pages_needed(options, length) > pools.device_pages()) {
      refuse(
          "a batch of {} in {} mode does not fit beside the document: raise --kv-device, or lower "
          "--batch",
          row.batch, mode_name(row.mode));
    }
    if (row.mode != Mode::sfi) return;
    const int64_t num_shared = settings_.separate_documents ? 0 : std::ssize(document_.tokens());
    const bool fits =
        engine_.settings().scheduler.fits_sketches(options, length, row.batch, num_shared);
    row.recall = fits ? options.recall : 0;
    if (row.recall != options.recall)
      log_warning("a batch of {} runs without recall: raise --kv-device for its sketches",
                  row.batch);
  }

  // Prefills the document into the prefix cache. One extra token makes its last page shareable too.
  Outcome prefill(int64_t member) {
    std::vector<Token> prompt = document_.tokens();
    prompt.push_back(prompt.back());
    const auto watcher = std::make_shared<PrefillWatcher>(std::ssize(prompt));
    Submission submission{request_for(std::move(prompt), Mode::dense, member), watcher};
    submission.request.settings.max_tokens = 1;
    engine_.submit({submission});
    return watcher->wait();
  }

  // A prompt that ends nearly two pages after a sparse one has a chunk's worth of dense tail, and
  // takes all else from the cache. A row's cost is linear in its position.
  double dense_seconds(const Range& rows) {
    constexpr int kNumSamples = 8;
    const std::vector<Token>& tokens = document_.tokens();
    double per_row = 0;
    for (int sample = 0; sample < kNumSamples; ++sample) {
      const int64_t middle =
          rows.first + rows.count * (2 * sample + 1) / (int64_t{2} * kNumSamples);
      const int64_t end = std::min(round_up(middle + kPageTokens / 2, kPageTokens), rows.end()) - 1;
      const auto reply = std::make_shared<Stopwatch>();
      Submission submission{request_for({tokens.begin(), tokens.begin() + end}, Mode::dense, 0),
                            reply};
      submission.request.settings.max_tokens = 1;
      engine_.submit({submission});
      const Outcome outcome = reply->wait();
      per_row += outcome.prefill_seconds / static_cast<double>(end - outcome.cached_tokens);
    }
    return per_row / kNumSamples * static_cast<double>(rows.count);
  }

  // `dense` is the same task's row in that mode, and may be `row` itself.
  void measure(TextRow& row, const TextRow& dense) {
    std::vector<std::vector<TextRequest>> by_member(row.batch);
    for (int64_t member = 0; member < row.batch; ++member)
      by_member[member] = document_.requests(row.task, member);
    const int64_t tokens_before = row.num_tokens;
    double seconds = 0;
    for (size_t index = 0; index < by_member[0].size(); ++index) {
      std::vector<TextRequest> batch;
      batch.reserve(row.batch);
      for (const std::vector<TextRequest>& own : by_member) batch.push_back(own[index]);
      seconds += answer(batch, row);
      for (int64_t member = 0; member < row.batch; ++member) {
        compare(row.answers[row.answers.size() - row.batch + member],
                dense.answers.at(index * row.batch + member), batch[member], member);
      }
    }
    const auto num_tokens = static_cast<double>(row.num_tokens - tokens_before);
    row.tokens_per_second.push_back(seconds > 0 ? num_tokens / seconds : 0);
  }

  // Fast steps' acceptance takes a run to measure, so that is left out where they could not win.
  void find_allowed_gain(TextRow& row, const TextRow& dense) {
    std::vector<std::vector<SequenceRequest>> batches;
    for (int64_t member = 0; member < row.batch; ++member) {
      const std::vector<TextRequest> requests = document_.requests(row.task, member);
      batches.resize(requests.size());
      for (size_t index = 0; index < requests.size(); ++index)
        batches[index].push_back(request_for(requests[index].prompt, Mode::exact, member));
    }
    if (!step_times_.contains(row.batch)) step_times_[row.batch] = time_steps(engine_, batches[0]);
    const std::optional<StepTimes>& times = step_times_.at(row.batch);
    if (!times) return;
    std::vector<SequenceText> texts;
    for (const SequenceRequest& request : batches | std::views::join)
      texts.push_back({request.prompt, dense.answers.at(texts.size()).tokens});
    double gain = times->gain_by_copying(texts);
    if (times->gain_by_fast_steps(1) > gain) {
      double chance = 0;
      for (const auto& batch : batches)
        chance += measure_fast_acceptance(engine_, batch) / static_cast<double>(batches.size());
      gain = std::max(gain, times->gain_by_fast_steps(chance));
    }
    row.allowed_gain = gain;
  }

 private:
  SequenceRequest request_for(std::vector<Token> prompt, Mode mode, int64_t member) const {
    SequenceRequest request{
        .prompt = std::move(prompt),
        .settings = {.options = model_.options, .max_tokens = settings_.max_tokens},
        .starts_with_others = true};
    request.settings.options.mode = mode;
    fit_recall(request.settings.options, std::ssize(document_.tokens()));
    const bool has_own = settings_.separate_documents && member > 0;
    std::string salt = has_own ? fmt::format("copy {}", member) : "";
    if (model_.options.sparse_prefill) salt += "sparse";  // or it would use stored dense pages
    request.names = PageNames::of(request.prompt, salt);
    return request;
  }

  // Returns the seconds from the batch's first token to its last.
  double answer(const std::vector<TextRequest>& batch, TextRow& row) {
    std::vector<std::shared_ptr<Stopwatch>> replies;
    std::vector<Submission> submissions;
    submissions.reserve(batch.size());
    for (int64_t member = 0; member < row.batch; ++member) {
      submissions.push_back({request_for(batch[member].prompt, row.mode, member),
                             replies.emplace_back(std::make_shared<Stopwatch>())});
      if (row.recall) submissions.back().request.settings.options.recall = *row.recall;
    }
    engine_.submit(std::move(submissions));
    Clock::time_point start = Clock::time_point::max(), end;
    for (int64_t member = 0; member < row.batch; ++member) {
      Stopwatch& reply = *replies[member];
      const Outcome outcome = reply.wait();
      start = std::min(start, reply.steps.at(0).end);
      end = std::max(end, reply.steps.back().end);
      row.num_tokens += outcome.num_generated - 1;
      row.num_slow_steps += outcome.slow_steps - 1;
      row.num_drafted += outcome.drafted;
      row.num_copied += outcome.copied_tokens;
      if (row.mode == Mode::exact) row.num_accepted += outcome.fast_steps;
      row.disk_bytes += outcome.disk_bytes;
      TextAnswer& own = row.answers.emplace_back();
      own.request.assign(batch[member].prompt.begin() + std::ssize(document_.tokens()),
                         batch[member].prompt.end());
      for (const auto& step : reply.steps) own.tokens.push_back(step.token.sampled.chosen.token);
      const bool has_end_token = reply.steps.back().token.finish == Finish::end_token;
      own.text = model_.tokenizer().decode(
          std::span(own.tokens).first(own.tokens.size() - size_t{has_end_token}));
      own.is_done = batch[member].is_done_by(own.text, outcome.ending == Ending::length);
    }
    return seconds_between(start, end);
  }

  void compare(TextAnswer& own, const TextAnswer& dense, const TextRequest& request,
               int64_t member) {
    const auto [mine, theirs] = std::ranges::mismatch(own.tokens, dense.tokens);
    if (mine == own.tokens.end() || theirs == dense.tokens.end()) return;
    own.differs_at = mine - own.tokens.begin();
    std::vector<Token> prompt = request.prompt;
    prompt.insert(prompt.end(), own.tokens.begin(), mine);
    own.dense_lead = std::abs(logprob_gap(std::move(prompt), *theirs, *mine, member));
  }

  // The log-probability of `first` minus that of `second` after `prompt`, under dense attention. A
  // token outside the top log-probabilities gets the lowest of those.
  double logprob_gap(std::vector<Token> prompt, Token first, Token second, int64_t member) {
    const auto reply = std::make_shared<Stopwatch>();
    Submission submission{request_for(std::move(prompt), Mode::dense, member), reply};
    submission.request.settings.max_tokens = 1;
    submission.request.settings.sampling = {.logprobs = true, .num_top_logprobs = kMaxTopLogprobs};
    engine_.submit({submission});
    reply->wait();
    const Sampled& sampled = reply->steps.at(0).token.sampled;
    const std::span top(sampled.top, sampled.num_top);
    const auto logprob = [&](Token token) {
      const auto found = std::ranges::find(top, token, &TokenLogprob::token);
      return found == top.end() ? top.back().logprob : found->logprob;
    };
    return logprob(first) - logprob(second);
  }

  Engine& engine_;
  const ServedModel& model_;
  const BenchDocument& document_;
  const TextBenchSettings& settings_;
  std::map<int64_t, std::optional<StepTimes>> step_times_;  // by batch
};

}  // namespace

TextRun run_text_bench(Engine& engine, const HeldModel& held, const ServedModel& model,
                       const BenchDocument& document, const TextBenchSettings& settings) {
  TextBench bench(engine, model, document, settings);
  TextRun run{.document = document.tokens(), .context = std::ssize(document.tokens())};
  for (const int64_t batch : settings.batches) {
    for (const TextTask task : settings.tasks) {
      for (const Mode mode : settings.modes)
        bench.check_fit(run.rows.emplace_back(TextRow{task, mode, batch}));
    }
  }

  const Outcome prefill = bench.prefill(0);
  run.cached_tokens = prefill.cached_tokens;
  run.prefill_seconds = prefill.prefill_seconds;
  run.prefill_flops =
      prefill_flops(held.whole, run.context) - prefill_flops(held.whole, run.cached_tokens);
  if (prefill.blocks.num_seen > 0) {
    run.sparse = {prefill.blocks.share(),
                  bench.dense_seconds({run.cached_tokens, run.context - run.cached_tokens})};
  }
  const int64_t num_copies = settings.separate_documents ? std::ranges::max(settings.batches) : 1;
  for (int64_t member = 1; member < num_copies; ++member) bench.prefill(member);

  const auto dense_of = [&](size_t index) -> const TextRow& {
    return run.rows[index - index % settings.modes.size()];
  };
  // Repeats are the outer loop, so that a busy spell on the machine does not fall on one row.
  for (int repeat = 0; repeat < settings.repeats; ++repeat) {
    log_info("repeat {} of {}", repeat + 1, settings.repeats);
    for (size_t index = 0; index < run.rows.size(); ++index)
      bench.measure(run.rows[index], dense_of(index));
  }
  for (size_t index = 0; index < run.rows.size(); ++index) {
    if (run.rows[index].mode == Mode::exact)
      bench.find_allowed_gain(run.rows[index], dense_of(index));
  }
  return run;
}

}  // namespace sfi
