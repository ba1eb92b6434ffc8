#include "kernels/cpu/expert_mixer.h"

#include <array>
#include <atomic>
#include <functional>
#include <numeric>

#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kMixedRowsPerTask = 8;
// With this many chosen experts for each thread, whole experts make even shares.
constexpr int64_t kSoloExpertsPerThread = 3;

// Each row is its gates and then its ups. The results replace the gates.
void apply_gating(const Context& context, const Gating& gating, const Rows& rows) {
  const int64_t size = rows.stride / 2;
  context.threads.for_ranges(
      rows.count, kMixedRowsPerTask, [&](int64_t begin, int64_t end, Scratch&) {
        for (int64_t row = begin; row < end; ++row) {
          float* first = row_of(rows, row);
#pragma omp simd
          for (int64_t i = 0; i < size; ++i) {
            const float gate = gating.gate(first[i]);
            first[i] = gate * gating.up(first[size + i]);
            first[size + i] = gating.gain * gate;
          }
          context.kernels.vector.apply_gates(Activation::sigmoid, first + size, size, first);
        }
      });
}

}  // namespace

void ExpertMixer::mix(const Context& context, const ExpertArgs& args) {
  const int64_t num_experts = args.experts.router.matrix.rows;
  const int64_t hidden = args.experts.router.matrix.columns;
  const int64_t num_chosen = args.routing.num_chosen;
  const int64_t num_choices = args.rows.count * num_chosen;
  const int64_t inner =
      (args.experts.gating == Gating() ? 1 : 2) * args.experts.gates[0].matrix.rows;
  float* next = memory_.get(num_choices * (hidden + inner) + args.rows.count * num_experts);
  const auto take = [&](int64_t count, int64_t size) {
    const Rows rows{{next, count * size}, count, size};
    next += count * size;
    return rows;
  };
  placed_ = take(num_choices, hidden);
  inner_ = take(num_choices, inner);
  logits_ = take(args.rows.count, num_experts);

  // Calls `visit(row, the row's choices)`.
  const auto for_rows = [&](auto visit) {
    context.threads.for_ranges(args.rows.count, kMixedRowsPerTask,
                               [&](int64_t begin, int64_t end, Scratch&) {
                                 for (int64_t row = begin; row < end; ++row) {
                                   visit(row_of(args.rows, row),
                                         std::span(choices_).subspan(row * num_chosen, num_chosen));
                                 }
                               });
  };
  choose(context, args);
  group(num_experts);
  for_rows([&](const float* row, std::span<const Choice> choices) {
    float* input = row_of(placed_, choices[0].place);
    apply_norm(args.norm, row, input);
    for (const Choice& choice : choices.subspan(1)) {
      std::copy_n(input, hidden, row_of(placed_, choice.place));
    }
  });
  run_chosen(context, args);
  for_rows([&](float* row, std::span<const Choice> choices) {
    for (const Choice& choice : choices) {
      const float* output = row_of(placed_, choice.place);
      const float weight = choice.weight * args.scale;
      for (int64_t i = 0; i < hidden; ++i) row[i] += weight * output[i];
    }
  });
}

void ExpertMixer::choose(const Context& context, const ExpertArgs& args) {
  const KernelSet in_f32{context.kernels.vector};
  linear({in_f32, context.threads, context.shared},
         {args.rows, &args.norm, {&args.experts.router, 1}, Combine::concatenate, logits_});

  const int64_t num_chosen = args.routing.num_chosen;
  const int64_t num_summed = args.routing.normalize ? num_chosen : logits_.stride;
  choices_.resize(args.rows.count * num_chosen);
  context.threads.for_ranges(
      args.rows.count, kMixedRowsPerTask, [&](int64_t begin, int64_t end, Scratch&) {
        std::vector<RankedCandidate> ranked(logits_.stride);  // integers, so even NaN has its place
        for (int64_t row = begin; row < end; ++row) {
          for (int32_t expert = 0; expert < logits_.stride; ++expert) {
            ranked[expert] = rank_candidate(row_of(logits_, row)[expert], expert);
          }
          std::ranges::partial_sort(ranked, ranked.begin() + num_chosen, std::greater());
          const auto odds = [&](int64_t i) {
            return std::exp(score_of(ranked[i]) - score_of(ranked[0]));
          };
          float sum = 0;
          for (int64_t i = 0; i < num_summed; ++i) sum += odds(i);
          for (int64_t i = 0; i < num_chosen; ++i) {
            choices_[row * num_chosen + i] = {position_of(ranked[i]), odds(i) / sum};
          }
        }
      });
}

void ExpertMixer::group(int64_t num_experts) {
  first_places_.assign(num_experts + 1, 0);
  for (Choice& choice : choices_) choice.place = first_places_[choice.expert + 1]++;
  std::partial_sum(first_places_.begin(), first_places_.end(), first_places_.begin());
  for (Choice& choice : choices_) choice.place += first_places_[choice.expert];
}

// One expert's products are too small for many threads, so each thread takes whole experts where it
// can. Either way gives the same bits.
void ExpertMixer::run_chosen(const Context& context, const ExpertArgs& args) {
  std::vector<int32_t> chosen;
  for (int32_t expert = 0; expert < args.experts.router.matrix.rows; ++expert) {
    if (num_rows_of(expert) > 0) chosen.push_back(expert);
  }
  std::ranges::sort(chosen, std::greater(), [&](int32_t expert) { return num_rows_of(expert); });

  const int64_t num_threads = context.threads.count();
  const bool are_few = std::ssize(chosen) < kSoloExpertsPerThread * num_threads;
  std::span<const int32_t> rest = chosen;
  // An expert with more than a thread's share of the rows would keep the others waiting.
  while (!rest.empty() && (are_few || num_rows_of(rest[0]) * num_threads > placed_.count)) {
    run_expert(context, args.experts, rest[0]);
    rest = rest.subspan(1);
  }
  if (rest.empty()) return;

  solos_.resize(num_threads);
  std::atomic<size_t> next = 0;
  context.threads.for_each(num_threads, [&](int64_t thread, Scratch&) {
    const Context own{context.kernels, solos_[thread].threads, solos_[thread].shared};
    for (size_t i = next++; i < rest.size(); i = next++) run_expert(own, args.experts, rest[i]);
  });
}

void ExpertMixer::run_expert(const Context& context, const Experts& experts, int32_t expert) const {
  const Rows rows = placed_.slice(first_places_[expert], num_rows_of(expert));
  const Rows inner = inner_.slice(first_places_[expert], rows.count);
  const std::array gate_up{experts.gates[expert], experts.ups[expert]};
  const bool is_silu = experts.gating == Gating();
  linear(context, {rows, nullptr, gate_up, is_silu ? Combine::gate : Combine::concatenate, inner});
  if (!is_silu) apply_gating(context, experts.gating, inner);
  linear(context, {inner, nullptr, {&experts.downs[expert], 1}, Combine::concatenate, rows});
}

}  // namespace sfi::cpu
