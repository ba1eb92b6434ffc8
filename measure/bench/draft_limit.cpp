#include "measure/bench/draft_limit.h"

#include "common/median.h"
#include "coordinator/engine/context_copier.h"
#include "measure/bench/stopwatch.h"
#include "measure/instruments.h"

namespace sfi {
namespace {

constexpr int32_t kFastDrafts = 7;
constexpr int32_t kMostDraftsInAll = 64;  // a step with more would take long to time
constexpr size_t kCycles = 3;

struct TimedStep {
  int32_t num_drafts;
  bool is_fast = false;
};

// Makes slow steps check the drafts of `steps`, and writes back how many there was room for. What a
// check costs does not depend on whether drafts are right, so they are all one token.
class ListedDrafter : public Drafter {
 public:
  explicit ListedDrafter(std::vector<TimedStep>& steps) : steps_(steps) {}

  int32_t count_fast_drafts(const DraftCosts& costs) const override {
    return next_ < steps_.size() && steps_[next_].is_fast
               ? std::min(steps_[next_].num_drafts, costs.max_drafts)
               : 0;
  }
  void propose(const SequenceText& /*text*/, const DraftCosts& costs,
               std::vector<Token>& drafts) override {
    if (next_ == steps_.size()) return;
    TimedStep& step = steps_[next_++];
    step.num_drafts = std::min(step.is_fast ? static_cast<int32_t>(drafts.size()) : step.num_drafts,
                               costs.max_drafts);
    drafts.assign(step.num_drafts, 0);
  }
  void observe(int32_t /*num_drafted*/, int32_t /*num_accepted*/) override {}

 private:
  std::vector<TimedStep>& steps_;
  size_t next_ = 0;
};

// Keeps the slow steps' tokens alone, and stops after `count` of them.
class SlowStopwatch : public Stopwatch {
 public:
  explicit SlowStopwatch(size_t count) : count_(count) {}

  bool on_token(const GeneratedToken& token) override {
    return (!token.slow || Stopwatch::on_token(token)) && steps.size() < count_;
  }

 private:
  size_t count_;
};

// Of the three spans from fast steps, the second has a refresh as steady drafting does, and the
// third has none. The steps before those two gather a first support, and are not counted.
std::vector<TimedStep> list_steps(int64_t batch_size) {
  std::vector<TimedStep> steps;
  for (size_t cycle = 0; cycle < kCycles; ++cycle) {
    for (const int32_t count : {0, 1, 2, 3, kFastDrafts, 15, 31}) {
      if (count <= 1 || count * batch_size <= kMostDraftsInAll) steps.push_back({count});
    }
    const TimedStep fast{std::min(kFastDrafts, steps.back().num_drafts), true};
    steps.insert(steps.end(), {{0}, fast, fast, fast});
  }
  return steps;
}

// What the copier offers at one place in an answer.
struct Offer {
  double chance;  // of its first draft
  int32_t num_right;
};

std::vector<Offer> list_offers(const SequenceText& text, int32_t max_drafts) {
  ContextCopier copier;
  std::vector<Offer> offers;
  for (size_t length = 1; length < text.answer.size(); ++length) {
    copier.catch_up({text.prompt, text.answer.first(length)});
    const std::vector<Token> drafts = copier.drafts(copier.chance(0) > 0 ? max_drafts : 0);
    const auto wrong = std::ranges::mismatch(drafts, text.answer.subspan(length)).in1;
    offers.push_back({copier.chance(0), static_cast<int32_t>(wrong - drafts.begin())});
  }
  return offers;
}

}  // namespace

double StepTimes::slow(int32_t num_drafts) const {
  if (checking.size() == 1) return checking.begin()->second;
  auto after = checking.upper_bound(num_drafts);
  if (after == checking.end()) --after;
  const auto before = std::prev(after);
  return before->second + (after->second - before->second) * (num_drafts - before->first) /
                              (after->first - before->first);
}

// The Selector runs every `min_gap` tokens, and after a span whose first draft was wrong.
double StepTimes::gain_by_fast_steps(double chance) const {
  double best = 1, num_tokens = 1;
  for (int32_t count = 1; count <= max_drafts; ++count) {
    num_tokens = 1 + chance * num_tokens;
    const double refreshes = std::min(1 - chance + num_tokens / min_gap, 1.0);
    best =
        std::max(best, num_tokens * slow(0) / (count * fast + slow(count) + refreshes * refresh));
  }
  return best;
}

double StepTimes::gain_by_copying(std::span<const SequenceText> texts) const {
  std::vector<std::vector<Offer>> answers;
  for (const SequenceText& text : texts) answers.push_back(list_offers(text, max_drafts));
  double best = 1;
  for (const double threshold : {0.0, 0.5, 0.8}) {
    for (int32_t count = 1; count <= max_drafts; ++count) {
      double seconds = 0, dense_seconds = 0;
      for (const std::vector<Offer>& offers : answers) {
        dense_seconds += static_cast<double>(offers.size()) * slow(0);
        for (size_t at = 0; at < offers.size();) {
          const int32_t num_drafts = offers[at].chance > threshold ? count : 0;
          seconds += slow(num_drafts);
          at += 1 + std::min(num_drafts, offers[at].num_right);
        }
      }
      if (seconds > 0) best = std::max(best, dense_seconds / seconds);
    }
  }
  return best;
}

std::optional<StepTimes> time_steps(Engine& engine, std::vector<SequenceRequest> batch) {
  const SfiOptions options = batch.at(0).settings.options;
  std::vector lists(batch.size(), list_steps(std::ssize(batch)));
  std::vector<std::shared_ptr<Stopwatch>> watches;
  std::vector<Submission> submissions;
  for (size_t i = 0; i < batch.size(); ++i) {
    SequenceRequest& request = batch[i];
    request.settings.ignore_eos = true;
    request.forced.assign(request.settings.max_tokens, 1);
    request.make_drafter = [&steps = lists[i]] { return std::make_unique<ListedDrafter>(steps); };
    submissions.push_back({std::move(request), watches.emplace_back(std::make_shared<SlowStopwatch>(
                                                   lists[i].size() + 1))});
  }
  engine.submit(std::move(submissions));
  for (const auto& watch : watches) watch->wait_until_ended();
  for (const auto& watch : watches) watch->wait();

  const std::vector<TimedStep>& steps = lists[0];
  const std::vector<Stopwatch::Step>& ends = watches[0]->steps;
  const auto seconds_of = [&](size_t i) { return seconds_between(ends[i].end, ends[i + 1].end); };
  const auto refreshes = [&](size_t i) { return i + 1 < steps.size() && steps[i + 1].is_fast; };
  std::map<int32_t, std::vector<double>> samples;
  for (size_t i = 0; i + 1 < ends.size(); ++i) {
    if (!steps[i].is_fast && !refreshes(i)) samples[steps[i].num_drafts].push_back(seconds_of(i));
  }
  if (ends.size() <= steps.size() / kCycles + 1) return std::nullopt;
  StepTimes times{.min_gap = options.min_gap,
                  .max_drafts = std::min(options.max_drafts(), 2 * samples.rbegin()->first + 1)};
  double least = 0;  // noise must not make more drafts look cheaper than fewer
  for (const auto& [count, seconds] : samples)
    times.checking[count] = least = std::max(least, median(seconds));
  std::vector<double> fast, refresh;
  for (size_t i = 1; i + 1 < ends.size(); ++i) {
    const int32_t count = steps[i].num_drafts;
    if (!steps[i].is_fast || refreshes(i) || count == 0) continue;
    fast.push_back(std::max(seconds_of(i) - times.slow(count), 0.0) / count);
    refresh.push_back(std::max(seconds_of(i - 1) - seconds_of(i), 0.0));
  }
  times.fast = fast.empty() ? times.slow(0) : median(fast);
  times.refresh = median(refresh);
  return times;
}

double measure_fast_acceptance(Engine& engine, std::vector<SequenceRequest> batch) {
  const int32_t count = std::min(15, batch.at(0).settings.options.max_drafts());
  std::vector<std::shared_ptr<Stopwatch>> watches;
  std::vector<Submission> submissions;
  for (SequenceRequest& request : batch) {
    request.make_drafter = scripted_drafts({count});
    submissions.push_back(
        {std::move(request), watches.emplace_back(std::make_shared<Stopwatch>())});
  }
  engine.submit(std::move(submissions));
  double num_right = 0, num_wrong = 0;
  for (const auto& watch : watches) {
    num_right += static_cast<double>(watch->wait().fast_steps);
    // A span that ends early had a wrong draft, unless the answer ends there.
    for (size_t at = 1, last_slow = 0; at + 1 < watch->steps.size(); ++at) {
      if (!watch->steps[at].token.slow) continue;
      num_wrong += std::cmp_less_equal(at - std::exchange(last_slow, at), count) ? 1 : 0;
    }
  }
  return num_right / std::max(num_right + num_wrong, 1.0);
}

}  // namespace sfi
