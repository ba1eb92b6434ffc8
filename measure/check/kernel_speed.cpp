#include "measure/check/kernel_speed.h"

#include <algorithm>

#include "common/clock.h"
#include "common/median.h"
#include "measure/check/checked_device.h"
#include "measure/random_model.h"
#include "measure/synthetic.h"
#include "worker/attention_tables.h"
#include "worker/slow/step_layout.h"

namespace sfi {
namespace {

constexpr HeadShape kHeads{32, 8, 128};
constexpr int64_t kWidth = kHeads.query_size();
constexpr int64_t kPageRows = 2 * kHeads.num_kv_heads * kPageTokens;
constexpr int32_t kManyRows = 256;
constexpr double kSecondsAtTheLimit = 0.02;

class Rig {
 public:
  Rig(Device& device, const DeviceLimits& limits, KvType type)
      : device_(device),
        limits_(limits),
        heads_{kHeads.num_heads, kHeads.num_kv_heads, kHeads.head_dim, type},
        page_size_(kPageRows * heads_.kv_row_size()),
        num_pages_(
            std::clamp<int64_t>(static_cast<int64_t>(limits.bytes_per_second * kSecondsAtTheLimit) /
                                    (page_size_ * int64_t{sizeof(Bf16)}),
                                2, 1024)) {
    device.prepare_attention(heads_);
    const std::vector<Bf16> page = synthetic_rows(heads_, kPageRows);
    kv_.resize(num_pages_ * page_size_);
    for (int64_t i = 0; i < num_pages_; ++i)
      upload(device, page, kv_.span().subspan(i * page_size_, page_size_));
    inputs_.assign(random_floats(kManyRows * kWidth, 1, 1));
  }

  // The pages' random values, if they are bf16, serve as a matrix.
  KernelSpeed product(int64_t num_rows) {
    const double per_output = 2.0 * static_cast<double>(num_rows * kWidth);
    const int64_t most = kv_.span().size() / kWidth;
    const int64_t outputs = num_rows == 1 ? most : fitting(per_output * 96, most / 96) * 96;
    const Projection projection{
        {DType::bf16, outputs, kWidth, {kv_.span().address(), [](const void*) {}}}};
    const LinearArgs args{{inputs_.span(), num_rows, kWidth},
                          nullptr,
                          {&projection, 1},
                          Combine::concatenate,
                          {outputs_.resize(num_rows * outputs), num_rows, outputs}};
    // For one row, the bytes of the matrix are as many as the operations.
    const double rate = per_output * static_cast<double>(outputs) /
                        median_seconds(device_, [&] { device_.linear(args); });
    return {fmt::format("matrix product, {} row(s)", num_rows), num_rows == 1, rate};
  }

  KernelSpeed prefill_attention() {
    const double per_page = 4.0 * kManyRows * kWidth * kPageTokens;
    const int64_t pages = fitting(per_page, num_pages_);
    const AttentionArgs args = attention(kManyRows, pages, {});
    return {name("prefill attention"), false,
            per_page * static_cast<double>(pages) /
                median_seconds(device_, [&] { device_.attend(args); })};
  }

  KernelSpeed decode_attention() {
    const AttentionArgs args = selecting_row();
    return {name("decode attention"), true,
            static_cast<double>(args.kv.size_bytes()) /
                median_seconds(device_, [&] { device_.attend(args); })};
  }

  // The Selector's time is what it adds to attention, against the evidence read once and written
  // once.
  KernelSpeed selection() {
    const AttentionArgs args = selecting_row();
    const auto num_tokens = static_cast<int32_t>(num_pages_ * kPageTokens);
    const SelectorArgs selector{{},
                                args.evidence,
                                0,
                                1,
                                kHeads.num_kv_heads,
                                kHeads.group_size(),
                                args.pages,
                                0,
                                num_tokens,
                                std::min(2048, num_tokens / 2)};
    DeviceArray<float> lse(device_);
    DeviceArray<SelectorSums> sums(device_);
    DeviceArray<RankedCandidate> best(device_);
    const double selecting = median_seconds(
        device_,
        [&] {
          device_.sum_logits({selector, lse.resize(kHeads.num_heads)});
          device_.weigh_candidates({selector, lse.span(), sums.resize(kHeads.num_kv_heads)});
          device_.score_candidates(
              {selector, sums.span(), best.resize(int64_t{kHeads.num_kv_heads} * selector.budget)});
        },
        [&] { device_.attend(args); });
    return {"Selector", true, 2 * static_cast<double>(args.evidence.size_bytes()) / selecting};
  }

 private:
  std::string name(const std::string& kernel) const {
    return name_for_type(kernel, heads_.kv_type);
  }

  AttentionArgs selecting_row() {
    return attention(1, num_pages_, {0, 0, kHeads.group_size() + 1});
  }

  // How many units of work take kSecondsAtTheLimit.
  int64_t fitting(double operations_each, int64_t most) const {
    return std::clamp<int64_t>(
        static_cast<int64_t>(limits_.flops * kSecondsAtTheLimit / operations_each), 1, most);
  }

  AttentionArgs attention(int32_t num_rows, int64_t num_pages, const EvidencePlace& evidence) {
    AttentionTables tables;
    for (int32_t page = 0; page < num_pages; ++page)
      tables.pages.push_back({page * page_size_, page * kPageTokens, kPageTokens, page});
    for (int32_t row = 0; row < num_rows; ++row)
      tables.rows.push_back({row * kWidth, row, static_cast<int32_t>(kMaxPositions), evidence});
    tables.close_group(0);
    AttentionArgs args = tables_.upload(tables);
    args.heads = heads_;
    args.scale = heads_.usual_scale();
    args.queries = inputs_.span();
    args.kv = kv_.span();
    args.partials = outputs_.resize(num_rows * partial_size(kHeads));
    args.evidence = evidence_.resize(evidence_size(kHeads, 1, num_pages));
    return args;
  }

  Device& device_;
  DeviceLimits limits_;
  HeadShape heads_;
  int64_t page_size_;
  int64_t num_pages_;
  DeviceArray<Bf16> kv_{device_};
  DeviceArray<float> inputs_{device_}, outputs_{device_}, evidence_{device_};
  DeviceAttentionTables tables_{device_};
};

}  // namespace

double median_seconds(Device& device, const std::function<void()>& timed,
                      const std::function<void()>& prepare) {
  std::vector<double> times(4);
  for (double& time : times) {
    prepare();
    device.synchronize();
    const Clock::time_point start = Clock::now();
    timed();
    device.synchronize();
    time = seconds_since(start);
  }
  return median({times.begin() + 1, times.end()});
}

std::vector<KernelSpeed> time_kernels(Device& device, const DeviceLimits& limits) {
  std::vector<KernelSpeed> speeds;
  for (const KvType type : {KvType::bf16, KvType::int8}) {
    Rig rig(device, limits, type);
    if (type == KvType::bf16) speeds = {rig.product(1), rig.product(kManyRows), rig.selection()};
    speeds.push_back(rig.prefill_attention());
    speeds.push_back(rig.decode_attention());
  }
  return speeds;
}

}  // namespace sfi
