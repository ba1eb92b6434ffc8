#include "measure/check/checked_device.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>

#include "kernels/cpu/stored_rows.h"
#include "kernels/device_array.h"

namespace sfi {
namespace {

// As shares of a value's size, or of 1 if it is smaller: the check's model keeps its values near 1.
constexpr double kAfterProducts = 0.03;
constexpr double kOneBf16Step = 0.01;
constexpr double kInF32 = 1e-3;
constexpr float kUndefined = std::numeric_limits<float>::quiet_NaN();

template <typename T>
std::span<T> on_host(DeviceSpan<T> span) {
  return {span.address(), static_cast<size_t>(span.size())};
}

std::vector<float> widened(std::span<const Bf16> values) {
  std::vector<float> floats(values.size());
  std::ranges::transform(values, floats.begin(), [](Bf16 value) { return to_float(value); });
  return floats;
}

// A tie may round either way, in a byte or in the scale. That moves an element by up to one step.
bool int8_rows_agree(const HeadShape& heads, const Bf16* actual, const Bf16* expected) {
  const double step = to_float(cpu::int8_tail(cpu::int8_bytes(expected), heads.head_dim).scale);
  for (int64_t i = 0; i < heads.head_dim; ++i) {
    const double error =
        cpu::stored_element(heads, actual, i) - cpu::stored_element(heads, expected, i);
    if (!(std::abs(error) <= (1 + kOneBf16Step) * step)) return false;
  }
  const double norm = cpu::stored_squared_norm(heads, expected);
  return std::abs(cpu::stored_squared_norm(heads, actual) - norm) <= kOneBf16Step * norm;
}

// Whether rounding may decide which experts the row chooses.
bool is_near_tie(std::span<float> router_logits, size_t num_chosen) {
  if (num_chosen == router_logits.size()) return false;
  std::ranges::sort(router_logits, std::greater());
  return router_logits[num_chosen - 1] - router_logits[num_chosen] < kInF32;
}

// Near-ties may swap, so two lists of the best are compared by their scores.
std::vector<float> sorted_scores(std::span<const RankedCandidate> best, int64_t budget) {
  std::vector<float> scores(best.size());
  std::ranges::transform(best, scores.begin(),
                         [](RankedCandidate c) { return c == 0 ? 0 : score_of(c); });
  for (auto list = scores.begin(); list != scores.end(); list += budget)
    std::sort(list, list + budget);
  return scores;
}

}  // namespace

// An operation's arguments, copied to the host as they are before it runs.
class CheckedDevice::Mirror {
 public:
  explicit Mirror(CheckedDevice& owner) : owner_(owner) {}

  template <typename T>
  DeviceSpan<T> operator()(DeviceSpan<T> span) {
    std::vector<std::byte>& bytes =
        copies_.emplace_back(sfi::download(owner_.inner(), span.template as<const std::byte>()));
    return {reinterpret_cast<T*>(bytes.data()), span.size()};
  }
  Rows operator()(const Rows& rows) { return {(*this)(rows.data), rows.count, rows.stride}; }
  KvRows operator()(const KvRows& kv) {
    return {(*this)(kv.data), kv.value_offset, kv.head_stride};
  }
  Weight operator()(const Weight& weight) const {
    return owner_.plain_weights_.at(weight.data.get());
  }
  std::vector<Weight> operator()(std::vector<Weight> stack) const {
    for (Weight& weight : stack) weight = (*this)(weight);
    return stack;
  }
  Projection operator()(const Projection& projection) const {
    Projection own{(*this)(projection.matrix)};
    if (projection.bias) own.bias = (*this)(*projection.bias);
    return own;
  }
  const Norm* operator()(const Norm* norm) {
    return norm == nullptr ? nullptr
                           : &norms_.emplace_back(Norm{(*this)(norm->scale), norm->epsilon});
  }
  SelectorArgs operator()(SelectorArgs args) {
    args.evidence = {owner_.evidence_.data(), std::ssize(owner_.evidence_)};
    args.pages = (*this)(args.pages);
    return args;
  }

 private:
  CheckedDevice& owner_;
  std::deque<std::vector<std::byte>> copies_;
  std::deque<Norm> norms_;
};

void CheckedDevice::count(const std::string& kernel, bool agrees) {
  Agreement& agreement = agreements_[kernel];
  ++agreement.num_values;
  agreement.num_wrong += int{!agrees};
}

void CheckedDevice::compare(const std::string& kernel, std::span<const float> actual,
                            std::span<const float> expected, double tolerance) {
  Agreement& agreement = agreements_[kernel];
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::isnan(expected[i])) continue;
    const bool near =
        std::isfinite(expected[i]) &&
        std::abs(actual[i] - expected[i]) <= tolerance * std::max(1.0F, std::abs(expected[i]));
    ++agreement.num_values;
    agreement.num_wrong += int{!near && actual[i] != expected[i]};
  }
}

Weight CheckedDevice::load(const HostTensor& tensor) {
  Weight weight = inner().load(tensor);
  plain_weights_[weight.data.get()] = plain_.load(tensor);
  return weight;
}

std::vector<Weight> CheckedDevice::load_stack(std::span<const HostTensor> tensors) {
  std::vector<Weight> weights = inner().load_stack(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    plain_weights_[weights[i].data.get()] = plain_.load(tensors[i]);
  }
  return weights;
}

void CheckedDevice::embed(const EmbedArgs& args) {
  Mirror copy(*this);
  const Rows expected = copy(args.output);
  plain_.embed({copy(args.table), copy(args.tokens), expected, args.scale});
  inner().embed(args);
  compare("embedding", sfi::download(inner(), args.output.data), on_host(expected.data), 0);
}

void CheckedDevice::linear(const LinearArgs& args) {
  Mirror copy(*this);
  std::vector<Projection> projections;
  std::ranges::transform(args.projections, std::back_inserter(projections), std::ref(copy));
  const LinearArgs plain{copy(args.input), copy(args.norm),   projections,
                         args.combine,     copy(args.output), args.scale};
  plain_.linear(plain);
  inner().linear(args);
  compare("matrix products", sfi::download(inner(), args.output.data), on_host(plain.output.data),
          kAfterProducts);
}

void CheckedDevice::mlp(const MlpArgs& args) {
  Mirror copy(*this);
  const std::array gate_up{copy(args.gate_up[0]), copy(args.gate_up[1])};
  const Rows expected = copy(args.rows);
  plain_.mlp({expected, *copy(&args.norm), gate_up, copy(args.down), copy(args.inner), args.scale});
  inner().mlp(args);
  compare("matrix products", sfi::download(inner(), args.rows.data), on_host(expected.data),
          kAfterProducts);
}

void CheckedDevice::mix_experts(const ExpertArgs& args) {
  Mirror copy(*this);
  const Experts experts{copy(args.experts.router), copy(args.experts.gates), copy(args.experts.ups),
                        copy(args.experts.downs)};
  const ExpertArgs plain{copy(args.rows), *copy(&args.norm), experts, args.routing, args.scale};
  const Projection router{experts.router};
  std::vector<float> logits(experts.router.rows);
  const Rows logit_row{{logits.data(), std::ssize(logits)}, 1, std::ssize(logits)};
  for (int64_t i = 0; i < plain.rows.count; ++i) {
    const Rows row = plain.rows.slice(i, 1);
    plain_.linear({row, &plain.norm, {&router, 1}, Combine::concatenate, logit_row});
    if (is_near_tie(logits, args.routing.num_chosen))
      std::ranges::fill(on_host(row.data), kUndefined);
  }
  plain_.mix_experts(plain);
  inner().mix_experts(args);
  compare("experts", sfi::download(inner(), args.rows.data), on_host(plain.rows.data),
          kAfterProducts);
}

void CheckedDevice::rotary(const RotaryArgs& args) {
  Mirror copy(*this);
  const RotaryArgs plain{copy(args.positions), copy(args.frequencies), args.magnitude,
                         copy(args.turns)};
  plain_.rotary(plain);
  inner().rotary(args);
  compare("rotary angles", sfi::download(inner(), args.turns), on_host(plain.turns), 1e-6);
}

void CheckedDevice::rotate(const RotateArgs& args) {
  Mirror copy(*this);
  const RotateArgs plain{args.heads,          copy(args.projected),  copy(args.query_norm),
                         copy(args.key_norm), copy(args.turns),      copy(args.queries),
                         copy(args.kv),       copy(args.kv_offsets), copy(args.key_factors)};
  std::ranges::fill(on_host(plain.kv.data), to_bf16(kUndefined));  // it may overlap the queries
  plain_.rotate(plain);
  inner().rotate(args);
  const std::string kernel = name_for_type("rotation and KV write", args.heads.kv_type);
  compare(kernel, sfi::download(inner(), args.queries), on_host(plain.queries), kInF32);
  const std::vector<Bf16> kv = sfi::download(inner(), args.kv.data);
  if (args.heads.kv_type == KvType::bf16) {
    compare(kernel, widened(kv), widened(on_host(plain.kv.data)), kOneBf16Step);
    return;
  }
  for (const int64_t first : on_host(plain.kv_offsets)) {
    for (int64_t head = 0; head < args.heads.num_kv_heads; ++head) {
      const int64_t key = first + head * args.kv.head_stride;
      for (const int64_t row : {key, key + args.kv.value_offset}) {
        count(kernel, int8_rows_agree(args.heads, &kv[row], plain.kv.data.address() + row));
      }
    }
  }
}

void CheckedDevice::sample(const SampleArgs& args) {
  Mirror copy(*this);
  const SampleArgs plain{copy(args.logits), args.num_logits,    args.num_tokens,
                         copy(args.rows),   copy(args.results), copy(args.edits)};
  plain_.sample(plain);
  inner().sample(args);
  const std::vector<Sampled> actual = sfi::download(inner(), args.results);
  const auto agree = [](const TokenLogprob& a, const TokenLogprob& b) {
    return a.token == b.token && std::abs(a.logprob - b.logprob) <= kInF32;
  };
  for (size_t i = 0; i < actual.size(); ++i) {
    const Sampled& expected = on_host(plain.results)[i];
    count("sampling",
          agree(actual[i].chosen, expected.chosen) && actual[i].num_top == expected.num_top &&
              std::equal(expected.top, expected.top + expected.num_top, actual[i].top, agree));
  }
}

void CheckedDevice::attend(const AttentionArgs& args) {
  Mirror copy(*this);
  const AttentionArgs plain{args.heads,          copy(args.queries),  copy(args.kv),
                            copy(args.groups),   copy(args.rows),     copy(args.pages),
                            args.bounds,         copy(args.partials), args.merge,
                            copy(args.evidence), args.scale};
  std::ranges::fill(on_host(plain.evidence), kUndefined);
  plain_.attend(plain);
  inner().attend(args);
  const std::string kernel = name_for_type(
      args.bounds.group_rows > 2 ? "prefill attention" : "decode attention", args.heads.kv_type);
  compare(kernel, sfi::download(inner(), args.partials), on_host(plain.partials), kAfterProducts);
  compare("logits for the Selector", sfi::download(inner(), args.evidence), on_host(plain.evidence),
          kAfterProducts);
}

void CheckedDevice::merge(const MergeArgs& call) {
  const auto& [heads, from, into] = call;
  Mirror copy(*this);
  const DeviceSpan<float> expected = copy(into);
  plain_.merge({heads, copy(from), expected});
  inner().merge({heads, from, into});
  compare("merge", sfi::download(inner(), into), on_host(expected), kInF32);
}

void CheckedDevice::copy_kv(const CopyKvArgs& args) {
  Mirror copy(*this);
  const CopyKvArgs plain{args.row_size, copy(args.from), copy(args.to), copy(args.moves)};
  plain_.copy_kv(plain);
  inner().copy_kv(args);
  count("gather", std::memcmp(sfi::download(inner(), args.to.data).data(), plain.to.data.address(),
                              plain.to.data.size_bytes()) == 0);
}

void CheckedDevice::pack(const PackArgs& args) {
  Mirror copy(*this);
  const PackArgs plain{copy(args.rows), args.num_narrow, copy(args.packed)};
  plain_.pack(plain);
  inner().pack(args);
  count("packing for the ring",
        std::ranges::equal(sfi::download(inner(), args.packed), on_host(plain.packed)));
}

void CheckedDevice::unpack(const PackArgs& args) {
  Mirror copy(*this);
  const PackArgs plain{copy(args.rows), args.num_narrow, copy(args.packed)};
  plain_.unpack(plain);
  inner().unpack(args);
  compare("packing for the ring", sfi::download(inner(), args.rows.data), on_host(plain.rows.data),
          0);
}

void CheckedDevice::sum_logits(const SumLogitsArgs& call) {
  const auto& [args, lse] = call;
  evidence_ = sfi::download(inner(), args.evidence);
  Mirror copy(*this);
  const DeviceSpan<float> expected = copy(lse);
  plain_.sum_logits({copy(args), expected});
  inner().sum_logits({args, lse});
  compare("Selector", sfi::download(inner(), lse), on_host(expected), kInF32);
}

void CheckedDevice::weigh_candidates(const WeighArgs& call) {
  const auto& [args, all_lse, sums] = call;
  Mirror copy(*this);
  const DeviceSpan<SelectorSums> expected = copy(sums);
  plain_.weigh_candidates({copy(args), copy(all_lse), expected});
  inner().weigh_candidates({args, all_lse, sums});
  const std::vector<double> actual = sfi::download(inner(), sums.as<double>());
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = on_host(expected.as<double>())[i];
    count("Selector", std::abs(actual[i] - wanted) <= kInF32 * wanted);
  }
}

void CheckedDevice::score_candidates(const ScoreArgs& call) {
  const auto& [args, all_sums, best] = call;
  Mirror copy(*this);
  const DeviceSpan<RankedCandidate> expected = copy(best);
  plain_.score_candidates({copy(args), copy(all_sums), expected});
  inner().score_candidates({args, all_sums, best});
  compare("Selector", sorted_scores(sfi::download(inner(), best), args.budget),
          sorted_scores(on_host(expected), args.budget), kInF32);
}

void CheckedDevice::pick_candidates(const PickArgs& args) {
  Mirror copy(*this);
  const PickArgs plain{copy(args.best), args.num_lists, args.budget, copy(args.selected)};
  plain_.pick_candidates(plain);
  inner().pick_candidates(args);
  count("top-k",
        std::ranges::equal(sfi::download(inner(), args.selected), on_host(plain.selected)));
}

void CheckedDevice::finish_selection(const FinishArgs& args) {
  Mirror copy(*this);
  FinishArgs plain = args;
  plain.best = copy(args.best);
  plain.selection = copy(args.selection);
  plain_.finish_selection(plain);
  inner().finish_selection(args);
  compare("Selector", sorted_scores(sfi::download(inner(), args.selection), args.budget),
          sorted_scores(on_host(plain.selection), args.budget), kInF32);
}

void CheckedDevice::list_support_moves(const SupportMovesArgs& args) {
  Mirror copy(*this);
  SupportMovesArgs plain = args;
  plain.selection = copy(args.selection);
  plain.pages = copy(args.pages);
  plain.working_pages = copy(args.working_pages);
  plain.moves = copy(args.moves);
  plain_.list_support_moves(plain);
  inner().list_support_moves(args);
  count("gather", std::ranges::equal(sfi::download(inner(), args.moves.as<int64_t>()),
                                     on_host(plain.moves.as<int64_t>())));
}

}  // namespace sfi
