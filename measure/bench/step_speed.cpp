#include "measure/bench/step_speed.h"

#include <deque>
#include <set>

#include "coordinator/engine/chunk_sizes.h"
#include "measure/check/kernel_speed.h"
#include "measure/random_model.h"
#include "measure/synthetic.h"
#include "model/parameter_counts.h"
#include "worker/attention_tables.h"
#include "worker/slow/step_layout.h"

namespace sfi {
namespace {

struct StepShape {
  const char* name;
  int32_t context, batch;
  int32_t rows;            // of each sequence
  int32_t selecting_rows;  // of those
  int32_t tokens;          // that its last row attends to
};

class StepTimer {
 public:
  StepTimer(Device& device, const HeldModel& model, const SfiOptions& options, int64_t num_pages)
      : device_(device),
        model_(model),
        options_(options),
        forward_(device, alone_, model.config, model.weights, model.config.vocab_size),
        pool_(device, PageLayout(model.config), num_pages) {
    device.prepare_attention(heads_);
    SyntheticPages synthetic(device, heads_);
    for (int32_t page = 0; page < num_pages; ++page) synthetic.fill(pool_, pool_.take(), page);
  }

  void time_decoding(const StepShape& step) {
    const AttentionArgs attention = lay_out(step, true);
    const int64_t num_rows = int64_t{step.batch} * step.rows;
    time_products(step, 1);
    add(step, "logits and sampling", recorded([&] { forward_.sample(); }),
        product_work(num_rows,
                     [](const TensorSpec& spec) { return spec.role == Role::embedding; }));
    const auto tokens = static_cast<double>(int64_t{step.batch} * step.tokens);
    add(step, "attention", in_all_layers([&](int layer) { attend(attention, layer); }),
        {tokens * static_cast<double>(pool_.layout().token_bytes()),
         tokens * step.rows * attention_flops(model_.config)});
    if (step.selecting_rows > 0 && Candidates(options_, step.tokens).need_scores())
      time_selector(step, attention);
  }

  // Attention is timed in one layer for every chunk, and the products in every layer for one chunk.
  void time_prefill(int32_t context) {
    const auto chunk = static_cast<int32_t>(
        std::min<int64_t>(default_chunk_rows(device_.can_overlap(), 1), context));
    const StepShape step{"prefill", context, 1, chunk, 0, chunk};
    lay_out(step, false);
    time_products(step, static_cast<double>(context) / chunk);
    std::deque<DeviceAttentionTables> tables;
    std::vector<AttentionArgs> chunks;
    for (int32_t first = 0; first < context; first += chunk) {
      const int32_t rows = std::min(chunk, context - first);
      chunks.push_back(
          tables.emplace_back(device_).upload(tables_for({"", context, 1, rows, 0, first + rows})));
    }
    const double one_layer = median_seconds(device_, [&] {
      for (const AttentionArgs& each : chunks) attend(each, 0);
    });
    add(step, "attention", one_layer * num_layers_,
        {0, attention_flops(model_.config) * context * (context + 1.0) / 2});
  }

  std::vector<KernelTime> take_times() { return std::move(times_); }

 private:
  struct Needs {
    double bytes = 0, flops = 0;
  };

  int64_t evidence_of_one(const StepShape& step) const {
    return evidence_size(heads_, step.selecting_rows, ceil_div(step.tokens, kPageTokens));
  }

  AttentionTables tables_for(const StepShape& step) const {
    AttentionTables tables;
    for (int32_t sequence = 0; sequence < step.batch; ++sequence) {
      const size_t first_page = tables.pages.size();
      for (int32_t first = 0; first < step.tokens; first += kPageTokens) {
        tables.pages.push_back({std::ssize(tables.pages) * pool_.layout().page_size(), first,
                                std::min(kPageTokens, step.tokens - first), first / kPageTokens});
      }
      for (int32_t i = 0; i < step.rows; ++i) {
        const auto row = static_cast<int32_t>(tables.rows.size());
        const EvidencePlace place{sequence * evidence_of_one(step), i * heads_.group_size(),
                                  step.selecting_rows * heads_.group_size() + 1,
                                  options_.selector.has_prior()};
        tables.rows.push_back({row * heads_.query_size(), row, step.tokens - step.rows + i,
                               i < step.selecting_rows ? place : EvidencePlace{}});
      }
      tables.close_group(first_page);
    }
    return tables;
  }

  // Runs the first layer once, so that every buffer holds values of the usual size.
  AttentionArgs lay_out(const StepShape& step, bool samples) {
    const int64_t num_rows = int64_t{step.batch} * step.rows;
    forward_.prepare({random_prompt(num_rows, 0, model_.config.vocab_size),
                      std::vector<int32_t>(num_rows, step.tokens),
                      std::vector<SampleRow>(samples ? num_rows : 0)});
    std::vector<int64_t> offsets(num_rows);
    for (int64_t row = 0; row < num_rows; ++row)
      offsets[row] = row / kPageTokens * pool_.layout().page_size() +
                     pool_.layout().row_offset(0, row % kPageTokens);
    kv_offsets_.assign(offsets);
    queries_.resize(num_rows * heads_.query_size());
    partials_.resize(num_rows * partial_size(heads_));
    const int64_t layer_size = std::max<int64_t>(step.batch * evidence_of_one(step), 1);
    layers_per_pass_ =
        layers_per_pass(device_.tuning(), layer_size, step.selecting_rows == 0 ? 1 : num_layers_);
    evidence_.resize(layers_per_pass_ * layer_size);
    const AttentionArgs args = tables_.upload(tables_for(step));
    forward_.embed();
    project(0);
    attend(args, 0);
    return args;
  }

  void project(int layer) {
    forward_.project(layer);
    forward_.rotate(layer, 0, queries_.span(), pool_.layer(layer), kv_offsets_.span());
  }

  void attend(AttentionArgs args, int layer) {
    args.heads = heads_;
    args.queries = queries_.span();
    args.kv = pool_.layer(layer).data;
    args.partials = partials_.span();
    args.evidence = evidence_.span().subspan(evidence_.span().size() / layers_per_pass_ *
                                             (layer % layers_per_pass_));
    args.scale = model_.config.layers[layer].attention.scale;
    device_.attend(args);
  }

  template <typename Filter>
  Needs product_work(int64_t num_rows, Filter counts) const {
    Needs needs;
    for (const HostWeight& weight : model_.weights.tensors) {
      if (weight.spec.is_unchosen || !counts(weight.spec)) continue;
      needs.bytes += static_cast<double>(weight.values.bytes.size());
      needs.flops += static_cast<double>(2 * num_rows * weight.spec.size());
    }
    return needs;
  }

  void time_products(const StepShape& step, double num_steps) {
    const auto time = [&](const char* kernel, bool is_first_half,
                          const std::function<void(int)>& work) {
      const Needs each = product_work(int64_t{step.batch} * step.rows, [&](const TensorSpec& spec) {
        const bool is_first =
            spec.role == Role::query || spec.role == Role::key || spec.role == Role::value;
        return spec.is_projection() && is_first == is_first_half;
      });
      add(step, kernel, in_all_layers(work) * num_steps,
          {each.bytes * num_steps, each.flops * num_steps});
    };
    time("query, key and value", true, [&](int layer) { project(layer); });
    time("output and MLP", false,
         [&](int layer) { forward_.finish_layer(layer, partials_.span()); });
  }

  // One pass of the Selector for one sequence stands for all. It must read the logits once.
  void time_selector(const StepShape& step, const AttentionArgs& attention) {
    const Candidates candidates(options_, step.tokens);
    const SelectorArgs args{options_.selector,
                            evidence_.span(),
                            evidence_.span().size() / layers_per_pass_,
                            layers_per_pass_,
                            heads_.num_kv_heads,
                            step.selecting_rows * heads_.group_size(),
                            attention.pages.first(ceil_div(step.tokens, kPageTokens)),
                            candidates.first,
                            candidates.end,
                            options_.budget};
    DeviceArray<float> lse(device_);
    DeviceArray<SelectorSums> sums(device_);
    DeviceArray<RankedCandidate> best(device_), picked(device_), kept(device_);
    const int64_t size = args.num_lists() * args.budget;
    FinishArgs last_steps{options_.follow,    options_.follow_decay, 0,
                          options_.recency,   options_.recent,       args.budget,
                          args.end_candidate, picked.resize(size),   kept.resize(size)};
    const double one_pass = median_seconds(
        device_,
        [&] {
          device_.sum_logits({args, lse.resize(args.num_lists() * args.num_rows)});
          device_.weigh_candidates({args, lse.span(), sums.resize(args.num_lists())});
          device_.score_candidates({args, sums.span(), best.resize(size)});
          device_.pick_candidates({best.span(), args.num_lists(), args.budget, picked.span()});
          device_.finish_selection(last_steps);
          last_steps.memory = options_.memory;
        },
        [&] {
          for (int layer = 0; layer < layers_per_pass_; ++layer) attend(attention, layer);
        });
    const int64_t num_logits =
        int64_t{step.batch} * step.tokens * step.selecting_rows * heads_.num_heads * num_layers_;
    add(step, "Selector", one_pass * step.batch * num_layers_ / layers_per_pass_,
        {static_cast<double>(num_logits) * sizeof(float), 0});
  }

  void add(const StepShape& step, const char* kernel, double time, const Needs& needs) {
    times_.push_back(
        {step.name, kernel, step.context, step.batch, step.rows, time, needs.bytes, needs.flops});
  }

  double in_all_layers(const std::function<void(int)>& work) {
    return recorded([&] {
      for (int layer = 0; layer < num_layers_; ++layer) work(layer);
    });
  }

  // Fast steps' keys are positive.
  double recorded(const std::function<void()>& work) {
    --key_;
    device_.run_recorded(key_, work);
    return median_seconds(device_, [&] { device_.run_recorded(key_, work); });
  }

  Device& device_;
  const HeldModel& model_;
  const HeadShape heads_ = model_.config.heads;
  const int num_layers_ = model_.config.num_layers();
  SfiOptions options_;
  Group alone_{device_};
  Forward forward_;
  PagePool pool_;
  DeviceAttentionTables tables_{device_};
  DeviceArray<int64_t> kv_offsets_{device_};
  DeviceArray<float> queries_{device_}, partials_{device_}, evidence_{device_};
  int layers_per_pass_ = 1;
  int64_t key_ = 0;
  std::vector<KernelTime> times_;
};

}  // namespace

std::vector<KernelTime> time_step_kernels(Device& device, const HeldModel& model,
                                          const SfiOptions& options,
                                          std::span<const BenchRow> rows) {
  constexpr int32_t kUsualSpan = 8, kLongestSpan = 64;
  int64_t num_pages = 1;
  for (const BenchRow& row : rows)
    num_pages = std::max(num_pages, row.batch * ceil_div(row.context, kPageTokens));
  StepTimer timer(device, model, options, num_pages);
  std::set<std::tuple<bool, int64_t, int64_t>> timed;
  for (const BenchRow& row : rows) {
    if (!timed.emplace(row.is_prefill, row.context, row.batch).second) continue;
    const auto context = static_cast<int32_t>(row.context);
    const auto batch = static_cast<int32_t>(row.batch);
    if (row.is_prefill) {
      timer.time_prefill(context);
      continue;
    }
    const Candidates candidates(options, context);
    timer.time_decoding(
        {"fast", context, batch, 1, 0, context - candidates.count() + candidates.num_kept});
    timer.time_decoding({"slow", context, batch, 1, 1, context});
    if (context < kLongestSpan) continue;
    for (const int32_t span : {2, 4, 5, kUsualSpan, 16, 33, kLongestSpan}) {
      if (batch == 1 || span == kUsualSpan)
        timer.time_decoding({"checking", context, batch, span, 2, context});
    }
  }
  return timer.take_times();
}

}  // namespace sfi
