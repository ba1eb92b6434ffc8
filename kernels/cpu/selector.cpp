// The Selector's scores, a page at a time. Entries that are not candidates are first given values
// that count for nothing, so the vector loops always run over whole lines.
#include <array>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

// Fixed, so that sums are taken in the same order for any number of threads.
constexpr int64_t kPagesPerTask = 8;

// Then sum_logits leaves each logit's exponential, less a line's own offset, and puts the offsets
// in the place of the norms. The evidence is a weighted sum of those lines.
bool keeps_exponentials(const SelectorArgs& args) {
  return args.options.alpha == 1 && !args.options.has_prior() && args.num_rows <= kPageTokens;
}

int64_t num_tasks(const SelectorArgs& args) { return ceil_div(args.pages.size(), kPagesPerTask); }

// Calls `visit(task, page_index, range)` for each page that holds candidates. A thread has the same
// pages in every pass, since two cores may not share a cache.
template <typename Visit>
void for_each_page(const Context& context, const SelectorArgs& args, Visit visit) {
  const int64_t share = std::max<int64_t>(ceil_div(num_tasks(args), context.threads.count()), 1);
  context.threads.for_ranges(args.pages.size(), share * kPagesPerTask,
                             [&](int64_t begin, int64_t end, Scratch&) {
                               for (int64_t index = begin; index < end; ++index) {
                                 const CandidateRange range(args, args.pages.address()[index]);
                                 if (range.begin < range.end)
                                   visit(index / kPagesPerTask, index, range);
                               }
                             });
}

template <typename ValueAt>
float log_sum(int64_t count, ValueAt value_at) {
  float highest = value_at(0);
  for (int64_t i = 1; i < count; ++i) highest = std::max(highest, value_at(i));
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::exp(value_at(i) - highest);
  return highest + std::log(sum);
}

}  // namespace

void CpuDevice::sum_logits(const SumLogitsArgs& call) {
  const auto& [args, lse] = call;
  const int64_t num_lines = lse.size();
  const bool keeps = keeps_exponentials(args);
  std::vector<RunningSoftmax> parts(num_tasks(args) * num_lines);
  for_each_page(context_, args, [&](int64_t task, int64_t page, const CandidateRange& range) {
    alignas(64) std::array<float, kPageTokens> unused;
    for (int64_t list = 0; list < args.num_lists(); ++list) {
      float* line = evidence_lines(args, list, page);
      float* offsets = line + int64_t{args.num_rows} * kPageTokens;
      for (int64_t row = 0; row < args.num_rows; ++row, line += kPageTokens) {
        if (page + 1 < args.pages.size()) prefetch_lines(line + args.page_stride(), 1);
        fill_outside(range, line, kMinusInfinity);
        RunningSoftmax& part = parts[task * num_lines + list * args.num_rows + row];
        context_.kernels.vector.softmax_line(line, kPageTokens, part, keeps ? line : unused.data());
        if (keeps) offsets[row] = part.highest;
      }
    }
  });
  for (int64_t line = 0; line < num_lines; ++line) {
    double highest = RunningSoftmax{}.highest;
    for (int64_t i = line; i < std::ssize(parts); i += num_lines) {
      highest = std::max<double>(highest, parts[i].highest);
    }
    double sum = 0;
    for (int64_t i = line; i < std::ssize(parts); i += num_lines) {
      sum += parts[i].sum * std::exp(parts[i].highest - highest);
    }
    lse.address()[line] = static_cast<float>(highest + std::log(sum));
  }
}

void CpuDevice::weigh_candidates(const WeighArgs& call) {
  const auto& [args, all_lse, sums] = call;
  const VectorKernels& kernels = context_.kernels.vector;
  std::vector<float> lse(args.num_lists() * args.num_rows);
  for (int64_t i = 0; i < std::ssize(lse); ++i) {
    lse[i] = total_lse(args, all_lse, i / args.num_rows, i % args.num_rows);
  }
  std::vector<SelectorSums> parts(num_tasks(args) * args.num_lists());
  for_each_page(context_, args, [&](int64_t task, int64_t page, const CandidateRange& range) {
    alignas(64) std::array<float, kPageTokens> prior;
    const bool has_prior = args.options.has_prior();
    if (has_prior) {
      kernels.position_prior(args.pages.address()[page].first_position - args.first_candidate,
                             args.end_candidate - args.first_candidate, prior.data());
      fill_outside(range, prior.data(), 0);
    }
    for (int64_t list = 0; list < args.num_lists(); ++list) {
      float* lines = evidence_lines(args, list, page);
      if (keeps_exponentials(args)) {
        if (page + 1 < args.pages.size()) prefetch_lines(lines + args.page_stride(), args.num_rows);
        parts[task * args.num_lists() + list].f +=
            kernels.add_lines(lines, &lse[list * args.num_rows], args.num_rows);
        continue;
      }
      if (has_prior) fill_outside(range, lines + int64_t{args.num_rows} * kPageTokens, 1);
      parts[task * args.num_lists() + list] +=
          kernels.weigh(lines, &lse[list * args.num_rows], args.num_rows, args.options.alpha,
                        has_prior ? prior.data() : nullptr);
    }
  });
  std::fill_n(sums.address(), sums.size(), SelectorSums{});
  for (int64_t i = 0; i < std::ssize(parts); ++i) sums.address()[i % args.num_lists()] += parts[i];
}

void CpuDevice::write_scores(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums) {
  const VectorKernels& kernels = context_.kernels.vector;
  const SelectorOptions& options = args.options;
  std::vector<Mixture> mixtures(args.num_lists());
  for (int64_t list = 0; list < args.num_lists(); ++list) {
    mixtures[list] = mixture_of(args, all_sums, list);
  }
  for_each_page(context_, args, [&](int64_t, int64_t page, const CandidateRange& range) {
    for (int64_t first = 0; first < args.num_lists(); first += args.num_kv_heads) {
      for (int64_t list = first; list < first + args.num_kv_heads; ++list) {
        float* scores = evidence_lines(args, list, page);
        // With no prior its weight is 0, and any finite line serves.
        const int64_t prior_line = options.has_prior() ? args.num_rows : 0;
        kernels.fuse(scores, scores + prior_line * kPageTokens, mixtures[list]);
        fill_outside(range, scores, kMinusInfinity);
        if (options.nms > 0) kernels.suppress(scores, options);
      }
      if (args.num_kv_heads >= kExclusivityMinHeads && options.exclusivity > 0) {
        kernels.push_apart(evidence_lines(args, first, page), args.num_kv_heads, args.head_stride(),
                           options);
      }
    }
  });
}

void CpuDevice::sum_heads(const SumHeadsArgs& call) {
  SelectorArgs args = call.selector;
  args.options.exclusivity = 0;
  write_scores(args, call.all_sums);
  const float coldness = 1 / args.options.exclusivity_temperature;
  for_each_page(context_, args, [&](int64_t, int64_t page, const CandidateRange& range) {
    for (int64_t layer = 0; layer < args.num_layers; ++layer) {
      const float* scores = evidence_lines(args, layer * args.num_kv_heads, page);
      for (int token = range.begin; token < range.end; ++token) {
        call.head_sums.address()[head_sum_index(args, layer, page, token)] = log_sum(
            args.num_kv_heads,
            [&](int64_t head) { return coldness * scores[head * args.head_stride() + token]; });
      }
    }
  });
}

void CpuDevice::score_apart(const ScoreApartArgs& call) {
  const SelectorArgs& args = call.selector;
  const float coldness = 1 / args.options.exclusivity_temperature;
  const auto least = static_cast<float>(std::log(kSelectorEpsilon));
  for_each_page(context_, args, [&](int64_t, int64_t page, const CandidateRange& range) {
    for (int64_t layer = 0; layer < args.num_layers; ++layer) {
      float* scores = evidence_lines(args, layer * args.num_kv_heads, page);
      for (int token = range.begin; token < range.end; ++token) {
        const int64_t index = head_sum_index(args, layer, page, token);
        const float total =
            log_sum(call.num_blocks, [&](int64_t block) { return call.head_sum(block, index); });
        for (int64_t head = 0; head < args.num_kv_heads; ++head) {
          float& score = scores[head * args.head_stride() + token];
          score += args.options.exclusivity * std::max(score * coldness - total, least);
        }
      }
    }
  });
  find_best(args, {}, call.best);
}

}  // namespace sfi::cpu
