#include "measure/check/checked_device.h"

#include <algorithm>
#include <any>
#include <boost/pfr/core.hpp>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>

#include "kernels/cpu/stored_rows.h"
#include "kernels/device_array.h"

namespace sfi {
namespace {

// Tolerances: relative for values above 1, else absolute. The check's model keeps its values near
// 1.
constexpr double kAfterProducts = 0.03;
constexpr double kOneBf16Step = 0.01;
constexpr double kInF32 = 1e-3;
constexpr float kUndefined = std::numeric_limits<float>::quiet_NaN();

template <typename T>
std::span<T> on_host(DeviceSpan<T> span) {
  return {span.address(), static_cast<size_t>(span.size())};
}

template <typename T>
bool has_bytes_of(Device& device, DeviceSpan<T> actual, DeviceSpan<T> expected) {
  return std::ranges::equal(download(device, actual.template as<std::byte>()),
                            std::as_bytes(on_host(expected)));
}

std::vector<float> widened(std::span<const Bf16> values) {
  std::vector<float> floats(values.size());
  std::ranges::transform(values, floats.begin(), [](Bf16 value) { return to_float(value); });
  return floats;
}

// Allows each element to differ by one quantisation step, since a tie may round either way.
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

// Lists of top candidates are compared by score, since rounding may swap those that nearly tie.
std::vector<float> sorted_scores(std::span<const RankedCandidate> best, int64_t budget) {
  std::vector<float> scores(best.size());
  std::ranges::transform(best, scores.begin(),
                         [](RankedCandidate c) { return c == 0 ? 0 : score_of(c); });
  for (auto list = scores.begin(); list != scores.end(); list += budget)
    std::sort(list, list + budget);
  return scores;
}

}  // namespace

// Copies an operation's arguments to the host, so that the plain loops can run on the same inputs.
// It owns the copies.
class CheckedDevice::Mirror {
 public:
  explicit Mirror(CheckedDevice& owner) : owner_(owner) {}

  // Runs the operation on both devices. Returns the copied arguments, with the expected results.
  template <typename Args>
  Args run(void (Device::*operation)(const Args&), const Args& args) {
    const Args plain = copy(args);
    (owner_.plain_.*operation)(plain);
    (owner_.inner().*operation)(args);
    return plain;
  }

  // A struct is copied field by field. The fields' copies are kept, since some are references.
  template <typename T>
  T copy(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      return value;
    } else {
      return std::apply([&](const auto&... fields) { return T{keep(copy(fields))...}; },
                        boost::pfr::structure_tie(value));
    }
  }
  template <typename T>
  DeviceSpan<T> copy(DeviceSpan<T> span) {
    auto& bytes = keep(sfi::download(owner_.inner(), span.template as<const std::byte>()));
    return {reinterpret_cast<T*>(bytes.data()), span.size()};
  }
  template <typename T>
  std::vector<T> copy(std::vector<T> values) {
    for (T& value : values) value = copy(value);
    return values;
  }
  template <typename T, size_t Size>
  std::span<T, Size> copy(std::span<T, Size> values) {
    return std::span<T, Size>(keep(copy(std::vector(values.begin(), values.end()))));
  }
  DeviceSpan<const RecallRow> copy(DeviceSpan<const RecallRow> rows) {
    return {keep(copy(sfi::download(owner_.inner(), rows))).data(), rows.size()};
  }
  Weight copy(const Weight& weight) { return owner_.plain_weights_.at(weight.data.get()); }
  std::optional<Weight> copy(const std::optional<Weight>& bias) {
    return bias ? std::optional(copy(*bias)) : std::nullopt;
  }
  const Norm* copy(const Norm* norm) { return norm == nullptr ? nullptr : &keep(copy(*norm)); }
  SelectorArgs copy(SelectorArgs args) {
    args.evidence = {owner_.evidence_.data(), std::ssize(owner_.evidence_)};
    args.pages = copy(args.pages);
    return args;
  }

 private:
  template <typename T>
  T& keep(T value) {
    return kept_.emplace_back().emplace<T>(std::move(value));
  }

  CheckedDevice& owner_;
  std::deque<std::any> kept_;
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

void CheckedDevice::compare(const std::string& kernel, DeviceSpan<float> actual,
                            DeviceSpan<float> expected, double tolerance) {
  compare(kernel, sfi::download(inner(), actual), on_host(expected), tolerance);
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
  Mirror mirror(*this);
  const EmbedArgs plain = mirror.run(&Device::embed, args);
  compare("embedding", args.output.data, plain.output.data, 0);
}

void CheckedDevice::linear(const LinearArgs& args) {
  Mirror mirror(*this);
  const LinearArgs plain = mirror.run(&Device::linear, args);
  compare("matrix products", args.output.data, plain.output.data, kAfterProducts);
}

void CheckedDevice::mlp(const MlpArgs& args) {
  Mirror mirror(*this);
  const MlpArgs plain = mirror.run(&Device::mlp, args);
  compare("matrix products", args.rows.data, plain.rows.data, kAfterProducts);
}

void CheckedDevice::mix_experts(const ExpertArgs& args) {
  Mirror mirror(*this);
  const ExpertArgs plain = mirror.copy(args);
  const Projection& router = plain.experts.router;
  std::vector<float> logits(router.matrix.rows);
  const Rows logit_row{{logits.data(), std::ssize(logits)}, 1, std::ssize(logits)};
  for (int64_t i = 0; i < plain.rows.count; ++i) {
    const Rows row = plain.rows.slice(i, 1);
    plain_.linear({row, &plain.norm, {&router, 1}, Combine::concatenate, logit_row});
    if (is_near_tie(logits, args.routing.num_chosen))
      std::ranges::fill(on_host(row.data), kUndefined);
  }
  plain_.mix_experts(plain);
  inner().mix_experts(args);
  compare("experts", args.rows.data, plain.rows.data, kAfterProducts);
}

void CheckedDevice::apply_gates(const GateArgs& args) {
  Mirror mirror(*this);
  const GateArgs plain = mirror.run(&Device::apply_gates, args);
  compare("gates and output norms", args.values.data, plain.values.data, kInF32);
}

void CheckedDevice::add_normed(const AddNormedArgs& args) {
  Mirror mirror(*this);
  const AddNormedArgs plain = mirror.run(&Device::add_normed, args);
  compare("gates and output norms", args.rows.data, plain.rows.data, kInF32);
  compare("gates and output norms", args.branch.data, plain.branch.data, 0);
}

void CheckedDevice::run_delta(const DeltaArgs& args) {
  Mirror mirror(*this);
  const DeltaArgs plain = mirror.run(&Device::run_delta, args);
  compare("DeltaNet", args.outputs.data, plain.outputs.data, kInF32);
  for (const DeltaRun& run : on_host(plain.runs)) {
    for (int32_t head = 0; run.to >= 0 && head < args.shape.num_value_heads(); ++head) {
      const int64_t first = plain.states.piece(run.to, head) - plain.states.memory.address();
      compare("DeltaNet", args.states.memory.subspan(first, args.states.piece_size),
              plain.states.memory.subspan(first, args.states.piece_size), kInF32);
    }
  }
}

void CheckedDevice::copy_blocks(const CopyBlocksArgs& args) {
  Mirror mirror(*this);
  const CopyBlocksArgs plain = mirror.run(&Device::copy_blocks, args);
  count("copies of states", has_bytes_of(inner(), args.to, plain.to));
}

void CheckedDevice::rotary(const RotaryArgs& args) {
  Mirror mirror(*this);
  const RotaryArgs plain = mirror.run(&Device::rotary, args);
  compare("rotary angles", args.turns, plain.turns, 1e-6);
}

void CheckedDevice::rotate(const RotateArgs& args) {
  Mirror mirror(*this);
  const RotateArgs plain = mirror.copy(args);
  std::ranges::fill(on_host(plain.kv.data), to_bf16(kUndefined));  // it may overlap the queries
  plain_.rotate(plain);
  inner().rotate(args);
  const std::string kernel = name_for_type("rotation and KV write", args.heads.kv_type);
  compare(kernel, args.queries, plain.queries, kInF32);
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
  Mirror mirror(*this);
  const SampleArgs plain = mirror.run(&Device::sample, args);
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

void CheckedDevice::sample_share(const SampleShareArgs& args) {
  const std::string kernel = "sampling in a group";
  Mirror mirror(*this);
  const SampleShareArgs plain = mirror.run(&Device::sample_share, args);
  compare(kernel, args.weights, plain.weights, kInF32);
  count(kernel, has_bytes_of(inner(), args.bins, plain.bins) &&
                    has_bytes_of(inner(), args.cutoffs, plain.cutoffs));
  const std::vector<ShareSample> all = sfi::download(inner(), args.samples);
  for (int64_t row = 0; row < args.logits.count; ++row) {
    const ShareSample& actual = all[args.member * args.logits.count + row];
    const ShareSample& expected = plain.sample_of(args.member, row);
    const auto values_of = [&](const ShareSample& sample) {
      std::vector values{static_cast<float>(std::max(sample.merit, -1e30)), sample.logit};
      if (!on_host(plain.rows)[row].sampling.logprobs) return values;
      values.insert(values.end(), {sample.lse, static_cast<float>(sample.num_top)});
      for (const TokenLogprob& top : std::span(sample.top, expected.num_top))
        values.push_back(top.logprob);
      return values;
    };
    count(kernel, actual.token == expected.token);
    compare(kernel, values_of(actual), values_of(expected), kInF32);
  }
}

void CheckedDevice::attend(const AttentionArgs& args) {
  Mirror mirror(*this);
  const AttentionArgs plain = mirror.copy(args);
  std::ranges::fill(on_host(plain.evidence), kUndefined);
  plain_.attend(plain);
  inner().attend(args);
  const std::string kernel =
      !args.choice.uses.empty()
          ? "sparse prefill"
          : name_for_type(args.bounds.group_rows > 2 ? "prefill attention" : "decode attention",
                          args.heads.kv_type);
  compare(kernel, args.partials, plain.partials, kAfterProducts);
  compare("logits for the Selector", args.evidence, plain.evidence, kAfterProducts);
}

void CheckedDevice::merge(const MergeArgs& args) {
  Mirror mirror(*this);
  const MergeArgs plain = mirror.run(&Device::merge, args);
  compare("merge", args.into, plain.into, kInF32);
}

void CheckedDevice::copy_kv(const CopyKvArgs& args) {
  Mirror mirror(*this);
  const CopyKvArgs plain = mirror.run(&Device::copy_kv, args);
  count("gather", std::memcmp(sfi::download(inner(), args.to.data).data(), plain.to.data.address(),
                              plain.to.data.size_bytes()) == 0);
}

void CheckedDevice::pack(const PackArgs& args) {
  Mirror mirror(*this);
  const PackArgs plain = mirror.run(&Device::pack, args);
  count("packing for the ring",
        std::ranges::equal(sfi::download(inner(), args.packed), on_host(plain.packed)));
}

void CheckedDevice::unpack(const PackArgs& args) {
  Mirror mirror(*this);
  const PackArgs plain = mirror.run(&Device::unpack, args);
  compare("packing for the ring", args.rows.data, plain.rows.data, 0);
}

void CheckedDevice::sum_logits(const SumLogitsArgs& args) {
  evidence_ = sfi::download(inner(), args.selector.evidence);
  Mirror mirror(*this);
  const SumLogitsArgs plain = mirror.run(&Device::sum_logits, args);
  compare("Selector", args.lse, plain.lse, kInF32);
}

void CheckedDevice::weigh_candidates(const WeighArgs& args) {
  Mirror mirror(*this);
  const WeighArgs plain = mirror.run(&Device::weigh_candidates, args);
  const std::vector<double> actual = sfi::download(inner(), args.sums.as<double>());
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = on_host(plain.sums.as<double>())[i];
    count("Selector", std::abs(actual[i] - wanted) <= kInF32 * wanted);
  }
}

void CheckedDevice::score_candidates(const ScoreArgs& args) {
  Mirror mirror(*this);
  const ScoreArgs plain = mirror.run(&Device::score_candidates, args);
  compare("Selector", sorted_scores(sfi::download(inner(), args.best), args.selector.budget),
          sorted_scores(on_host(plain.best), args.selector.budget), kInF32);
}

void CheckedDevice::sum_heads(const SumHeadsArgs& args) {
  Mirror mirror(*this);
  const SumHeadsArgs plain = mirror.run(&Device::sum_heads, args);
  compare("Selector", args.head_sums, plain.head_sums, kInF32);
}

void CheckedDevice::score_apart(const ScoreApartArgs& args) {
  Mirror mirror(*this);
  const ScoreApartArgs plain = mirror.run(&Device::score_apart, args);
  compare("Selector", sorted_scores(sfi::download(inner(), args.best), args.selector.budget),
          sorted_scores(on_host(plain.best), args.selector.budget), kInF32);
}

void CheckedDevice::pick_candidates(const PickArgs& args) {
  Mirror mirror(*this);
  const PickArgs plain = mirror.run(&Device::pick_candidates, args);
  count("top-k",
        std::ranges::equal(sfi::download(inner(), args.selected), on_host(plain.selected)));
}

void CheckedDevice::finish_selection(const FinishArgs& args) {
  Mirror mirror(*this);
  const FinishArgs plain = mirror.run(&Device::finish_selection, args);
  compare("Selector", sorted_scores(sfi::download(inner(), args.selection), args.budget),
          sorted_scores(on_host(plain.selection), args.budget), kInF32);
}

void CheckedDevice::place_support(const PlaceSupportArgs& args) {
  Mirror mirror(*this);
  const PlaceSupportArgs plain = mirror.run(&Device::place_support, args);
  count("gather", has_bytes_of(inner(), args.positions, plain.positions) &&
                      has_bytes_of(inner(), args.sources, plain.sources) &&
                      has_bytes_of(inner(), args.counts, plain.counts));
}

void CheckedDevice::list_moves(const ListMovesArgs& args) {
  Mirror mirror(*this);
  const ListMovesArgs plain = mirror.run(&Device::list_moves, args);
  count("gather", has_bytes_of(inner(), args.moves, plain.moves) &&
                      has_bytes_of(inner(), args.names, plain.names));
}

void CheckedDevice::locate_rows(const LocateRowsArgs& args) {
  Mirror mirror(*this);
  const LocateRowsArgs plain = mirror.run(&Device::locate_rows, args);
  count("gather", has_bytes_of(inner(), args.moves, plain.moves));
}

void CheckedDevice::sketch(const SketchArgs& args) {
  Mirror mirror(*this);
  const SketchArgs plain = mirror.run(&Device::sketch, args);
  count("recall", has_bytes_of(inner(), args.to, plain.to));
}

void CheckedDevice::choose_recalled(const ChooseRecalledArgs& args) {
  Mirror mirror(*this);
  const RecallLayer plain = mirror.run(&Device::choose_recalled, args).layer;
  const std::vector<RankedCandidate> chosen = sfi::download(inner(), args.layer.chosen);
  for (int64_t task = 0; task < plain.num_tasks(); ++task) {
    const int32_t size = plain.row_of(task).count;
    compare("recall", sorted_scores(std::span(chosen).subspan(task * plain.most_count, size), size),
            sorted_scores(std::span(plain.chosen_of(task), size), size), kInF32);
  }
}

void CheckedDevice::attend_recalled(const AttendRecalledArgs& args) {
  Mirror mirror(*this);
  const AttendRecalledArgs plain = mirror.run(&Device::attend_recalled, args);
  compare("recall", args.partials, plain.partials, kInF32);
}

void CheckedDevice::summarize(const SummarizeArgs& args) {
  Mirror mirror(*this);
  const SummarizeArgs plain = mirror.run(&Device::summarize, args);
  const std::vector<Bf16> actual = sfi::download(inner(), args.to);
  const int64_t row_size = args.heads.kv_row_size();
  for (const KvMove& move : on_host(plain.moves)) {
    for (int64_t i = 0; i < int64_t{2} * args.heads.num_kv_heads * kBlocksPerPage; ++i) {
      const int64_t at =
          move.to + (i / kBlocksPerPage * kPageTokens + i % kBlocksPerPage) * row_size;
      if (args.heads.kv_type == KvType::int8) {
        count("sparse prefill", int8_rows_agree(args.heads, &actual[at], plain.to.address() + at));
      } else {
        compare("sparse prefill", widened(std::span(actual).subspan(at, row_size)),
                widened(on_host(plain.to).subspan(at, row_size)), kOneBf16Step);
      }
    }
  }
}

void CheckedDevice::score_blocks(const ScoreBlocksArgs& args) {
  Mirror mirror(*this);
  const ScoreBlocksArgs plain = mirror.copy(args);
  std::ranges::fill(on_host(plain.scores), kUndefined);
  plain_.score_blocks(plain);
  inner().score_blocks(args);
  compare("sparse prefill", args.scores, plain.scores, kAfterProducts);
  compare("sparse prefill", args.best, plain.best, kAfterProducts);
}

void CheckedDevice::choose_blocks(const ChooseBlocksArgs& args) {
  Mirror mirror(*this);
  const ChooseBlocksArgs plain = mirror.run(&Device::choose_blocks, args);
  count("sparse prefill", has_bytes_of(inner(), args.uses, plain.uses) &&
                              has_bytes_of(inner(), args.num_whole, plain.num_whole));
}

}  // namespace sfi
