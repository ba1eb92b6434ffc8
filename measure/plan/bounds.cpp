#include "measure/plan/bounds.h"

#include <cmath>
#include <map>

#include "comm/communicator.h"
#include "coordinator/engine/chunk_sizes.h"
#include "coordinator/engine/sparse_prefill.h"
#include "worker/working_set.h"

namespace sfi {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

double as_real(int64_t count) { return static_cast<double>(count); }

// Of things that may happen at once.
Bound longest_of(std::initializer_list<Bound> bounds) {
  return std::ranges::max(bounds, {}, &Bound::seconds);
}

// The tokens past the first `resident` that a prompt's chunks find before them, added up. It is
// least when the last chunks are full.
double tokens_streamed(double context, double resident, double chunk_rows) {
  const double excess = std::max(context - resident, 0.0);
  const double num_chunks = std::floor(excess / chunk_rows);
  return num_chunks * (excess - chunk_rows * (num_chunks + 1) / 2);
}

// What a sparse prefill is expected to leave out of the prefill's arithmetic.
double skipped_flops(const ModelConfig& config, const Workload& work) {
  const Range rows = work.options.sparse_prefill ? sparse_rows_of(work.context) : Range{};
  double num_pairs = 0;
  for (int64_t first = rows.first; first < rows.end(); first += kPageTokens)
    num_pairs += as_real(first * kPageTokens) * (1 - sparse_cost_share(usual_read_share(first)));
  return 4 * num_pairs *
         as_real(config.heads.query_size() *
                 config.count_before(config.num_layers() - 1, Mixer::full));
}

}  // namespace

// Of things that happen one after another.
class Bounds::Costs {
 public:
  Costs(std::initializer_list<Bound> parts) {
    for (const Bound& part : parts) seconds_[part.limit] += part.seconds;
  }

  void add(const Costs& other, double times) {
    for (const auto& [limit, seconds] : other.seconds_) seconds_[limit] += seconds * times;
  }

  Bound total() const {
    Bound largest;
    double sum = 0;
    for (const auto& [limit, seconds] : seconds_) {
      largest = longest_of({largest, {seconds, limit}});
      sum += seconds;
    }
    return {sum, largest.limit};
  }

 private:
  std::map<std::string_view, double> seconds_;  // by limit
};

Bounds::Bounds(const ModelOutline& model, const Hardware& hardware, const Workload& work,
               int num_ranks, const Split& split)
    : Bounds(model, Share::widest(split).cut(model.config), hardware, work, num_ranks, split) {}

Bounds::Bounds(const ModelOutline& model, const ModelConfig& own, const Hardware& hardware,
               const Workload& work, int num_ranks, const Split& split)
    : hardware_(hardware),
      work_(work),
      split_(split),
      all_ranks_(num_ranks),
      all_hosts_(hardware.num_hosts(num_ranks)),
      num_groups_(num_ranks / split.group_size),
      num_layers_(own.num_layers()),
      paged_layers_(own.num_layers(Mixer::full)),
      whole_heads_(model.config.heads),
      whole_parameters_(model.parameters()),
      context_(as_real(work.context)),
      batch_(as_real(work.batch)),
      hidden_size_(as_real(own.hidden_size)),
      layer_weight_bytes_(model.layer_weight_bytes()),
      table_weight_bytes_(as_real(size_of(model.weight_type))),
      prefill_flops_(prefill_flops(model.config, work.context)),
      skipped_flops_(skipped_flops(model.config, work)),
      num_ranks_(num_ranks / split.head_parts),
      num_hosts_(std::min(all_hosts_, num_ranks_)),
      heads_(own.heads),
      parameters_(ParameterCounts::of(own)),
      token_bytes_(paged_layers_ == 0 ? 0 : as_real(PageLayout(own).token_bytes())),
      pair_flops_(attention_flops(own)),
      state_bytes_(as_real(state_bytes(own, work.context))) {}

// The matrix products of rows that sample, on one of `parts` ranks that reads `bytes`.
// The rows may all choose the same experts.
Bound Bounds::weights(double num_rows, double bytes, int parts) const {
  const double flops = 2 * as_real(whole_parameters_.per_step()) / parts * num_rows;
  return longest_of(
      {{bytes / hardware_.memory_bandwidth, "weights"}, {flops / hardware_.peak, "arithmetic"}});
}

double Bounds::step_bytes(const ParameterCounts& counts) const {
  return as_real(counts.layers) * layer_weight_bytes_ + as_real(counts.table) * table_weight_bytes_;
}

// For a group's rows.
Bound Bounds::own_weights(double num_rows) const {
  return weights(num_rows, step_bytes(parameters_), split_.group_size);
}

// No algorithm does better than one hop, in which each rank, and each host over all its ranks'
// network ports, sends the sums that others finish.
double Bounds::all_reduce_seconds(double bytes, int parts) const {
  if (parts == 1) return 0;
  const int num_local = hardware_.num_local_ranks(parts);
  const int hosts = hardware_.num_hosts(parts);
  const double within =
      hardware_.link_latency + bytes * (num_local - 1) / num_local / hardware_.link_bandwidth;
  const double between = hardware_.network_latency +
                         bytes * (hosts - 1) / hosts / num_local / hardware_.network_bandwidth;
  return std::max(num_local > 1 ? within : 0, hosts > 1 ? between : 0);
}

// A group reduces its rows in f32, after the embedding and twice in each layer.
Bound Bounds::reductions(double num_rows, int num_layers) const {
  const double bytes = num_rows * hidden_size_ * kFloatBytes;
  return {(1 + 2 * num_layers) * all_reduce_seconds(bytes, split_.group_size), "links"};
}

// Each token is attended to by `num_rows` rows.
Bound Bounds::attention(double num_tokens, int32_t num_rows) const {
  const double flops = pair_flops_ * num_tokens * num_rows;
  return longest_of({{num_tokens * token_bytes_ / hardware_.memory_bandwidth, "KV"},
                     {flops / hardware_.peak, "arithmetic"}});
}

Bound Bounds::states(double num_sequences) const {
  return {num_sequences * state_bytes_ / hardware_.memory_bandwidth, "KV"};
}

// The counts are for all ranks together. What is on disk is among the cold.
Bound Bounds::streaming(double cold_tokens, double disk_tokens) const {
  return longest_of(
      {{cold_tokens * token_bytes_ / num_ranks_ / hardware_.host_bandwidth, "host memory"},
       {disk_tokens * token_bytes_ * split_.head_parts / all_hosts_ / hardware_.disk_bandwidth,
        "disk"}});
}

int64_t Bounds::query_bytes() const { return heads_.query_size() * kFloatBytes; }

int64_t Bounds::partial_bytes() const { return partial_size(heads_) * kFloatBytes; }

// One rank's best, for one layer.
int64_t Bounds::candidate_bytes() const {
  return int64_t{heads_.num_kv_heads} * work_.options.budget * int64_t{sizeof(RankedCandidate)};
}

bool Bounds::selects(Mode mode) const {
  return mode == Mode::sfi &&
         Candidates(work_.options, static_cast<int32_t>(work_.context)).need_scores();
}

int64_t Bounds::ring_bytes(Mode mode) const {
  // A decoding row's key and value travel with its query.
  const int64_t gathered =
      round_up(heads_.query_size() + heads_.num_kv_heads * heads_.kv_row_size(), 4) * kFloatBytes;
  int64_t bytes = gathered + partial_bytes();
  if (selects(mode)) {
    const int64_t sums =
        heads_.num_heads * kFloatBytes + heads_.num_kv_heads * int64_t{sizeof(SelectorSums)};
    bytes += num_ranks_ * sums + candidate_bytes();
  }
  return bytes * paged_layers_ * (num_ranks_ - 1) * split_.head_parts;
}

double Bounds::slowest_bandwidth() const {
  if (num_hosts_ == 1) return hardware_.link_bandwidth;
  if (num_hosts_ == num_ranks_) return hardware_.network_bandwidth;
  return std::min(hardware_.link_bandwidth, hardware_.network_bandwidth);
}

// For one block to go all the way round, or to the farthest rank and back. A rank forwards a block
// only when it has all of it.
double Bounds::lap_seconds(double bytes) const {
  if (num_ranks_ == 1) return 0;
  const int num_crossings = num_hosts_ > 1 ? num_hosts_ : 0;
  const double within = hardware_.link_latency + bytes / hardware_.link_bandwidth;
  const double between = hardware_.network_latency + bytes / hardware_.network_bandwidth;
  if (route_for(num_ranks_, std::llround(bytes)) == LinkRoute::direct)
    return 2 * std::max(num_ranks_ > num_crossings ? within : 0, num_crossings > 0 ? between : 0);
  return num_crossings * between + (num_ranks_ - num_crossings) * within;
}

// A lone row's partial result sets out right behind its query, so the two make one lap between
// them. When every rank has rows, each waits for all the queries before it attends.
double Bounds::ring_seconds() const {
  const double row_bytes = as_real(query_bytes());
  if (work_.batch < num_ranks_) return paged_layers_ * lap_seconds(row_bytes);
  const double bytes = row_bytes * std::floor(batch_ / num_ranks_);
  const bool is_direct = route_for(num_ranks_, std::llround(bytes)) == LinkRoute::direct;
  return paged_layers_ * lap_seconds(bytes) * (is_direct ? 1 : 2.0 * (num_ranks_ - 1) / num_ranks_);
}

// A decoding rank takes in every other rank's candidates, and other hosts' over the network.
double Bounds::collect_seconds() const {
  const double bytes =
      as_real(candidate_bytes()) * paged_layers_ * std::max(std::floor(batch_ / num_ranks_), 1.0);
  const double last_link = num_hosts_ == 1
                               ? hardware_.link_bandwidth
                               : std::max(hardware_.link_bandwidth, hardware_.network_bandwidth);
  const int num_remote =
      num_ranks_ - std::max(hardware_.num_local_ranks(all_ranks_) / split_.head_parts, 1);
  return bytes * std::max((num_ranks_ - 1) / last_link, num_remote / hardware_.network_bandwidth);
}

Bound Bounds::prefill(const ByTier& pages) const {
  const int64_t num_pages = ceil_div(work_.context, kPageTokens);
  const double resident = as_real(pages.device) * kPageTokens * num_ranks_;
  const double in_memory = resident + as_real(pages.host) * kPageTokens * num_ranks_;
  // Its own working set may push a prompt's last pages out.
  const bool may_stream =
      pages.host + pages.disk > 0 &&
      context_ + as_real(work_.options.working_set_tokens() + kPageTokens) * num_ranks_ > resident;
  const double chunk_rows =
      as_real(work_.max_chunk_rows.value_or(default_chunk_rows(hardware_.is_gpu, num_ranks_)) *
              (may_stream ? kStreamedChunkFactor : 1));
  const double num_chunks = std::ceil(context_ / chunk_rows);
  const double whole_layers = std::max(paged_layers_ - 1, 0);
  // A sparse prefill may choose no cold page.
  const double share = skipped_flops_ > 0 ? 0 : whole_layers / std::max(paged_layers_, 1);

  const double weight_bytes =
      num_chunks * as_real(parameters_.layers - parameters_.last_layer) * layer_weight_bytes_;
  // A link carries the rows of all ranks but one.
  const double rows_on_a_link =
      std::max(context_ - as_real(ceil_div(num_pages, num_ranks_) * kPageTokens), 0.0);
  // GPUs relay queries and outputs in bf16, which saves as many bytes as a query has in f32. A
  // sparse step is not relayed.
  const bool relays = hardware_.is_gpu && skipped_flops_ == 0;
  const int64_t row_bytes = partial_bytes() + (relays ? 0 : query_bytes());
  const double link_bytes = whole_layers * rows_on_a_link * as_real(row_bytes);
  const Costs computing{
      {(prefill_flops_ - skipped_flops_) / all_ranks_ / hardware_.peak, "arithmetic"},
      reductions(context_ / num_groups_, num_layers_ - 1)};
  return longest_of({computing.total(),
                     {weight_bytes / hardware_.memory_bandwidth, "weights"},
                     {link_bytes / slowest_bandwidth(), "links"},
                     {num_chunks * whole_layers * lap_seconds(0), "links"},
                     streaming(share * tokens_streamed(context_, resident, chunk_rows),
                               share * tokens_streamed(context_, in_memory, chunk_rows))});
}

// The chain of one layer after another counts the rank with the least to do, since a busier one's
// extra work may hide behind the ring.
Bounds::Costs Bounds::slow_step(Mode mode, const ByTier& pages, int32_t num_rows) const {
  const int64_t full_pages = work_.context / kPageTokens / num_ranks_;
  const double own_tokens = num_ranks_ == 1 ? context_ : as_real(full_pages * kPageTokens);
  const double group_rows = num_rows * std::max(std::floor(batch_ / num_groups_), 1.0);
  const Costs chain{own_weights(group_rows),
                    reductions(group_rows, num_layers_),
                    attention(batch_ * own_tokens, num_rows),
                    states(std::max(std::floor(batch_ / num_ranks_), 1.0)),
                    {ring_seconds() + (selects(mode) ? collect_seconds() : 0), "links"}};

  const double rows_on_a_link = num_rows * (batch_ - std::ceil(batch_ / num_ranks_));
  const double link_bytes =
      paged_layers_ * rows_on_a_link * as_real(query_bytes() + partial_bytes());
  const auto tokens_past = [&](int64_t num_pages) {
    return std::max(batch_ * context_ - as_real(num_pages) * kPageTokens * num_ranks_, 0.0);
  };
  const Bound beside =
      longest_of({{link_bytes / slowest_bandwidth(), "links"},
                  streaming(tokens_past(pages.device), tokens_past(pages.device + pages.host))});
  return beside.seconds > chain.total().seconds ? Costs{beside} : chain;
}

// On the rank with the most sequences.
Bounds::Costs Bounds::fast_step(Mode mode) const {
  const Candidates candidates(work_.options, static_cast<int32_t>(work_.context));
  const double support = context_ - candidates.count() + candidates.num_kept;
  const double num_rows = std::ceil(batch_ / num_ranks_);
  SfiOptions options = work_.options;
  options.mode = mode;
  const double sketch =
      as_real(recalled_bytes(options, heads_, work_.context)) * paged_layers_ * heads_.num_kv_heads;
  Bound reading = attention(num_rows * support);
  reading.seconds += num_rows * sketch / hardware_.memory_bandwidth;
  const double group_rows = std::ceil(batch_ / num_groups_);
  return {own_weights(group_rows), reductions(group_rows, num_layers_), reading, states(num_rows)};
}

// With the count of fast steps' drafts that is quickest, which may be none.
Bound Bounds::exact_token(const ByTier& pages) const {
  Bound best = slow_step(Mode::exact, pages).total();
  double num_tokens = 1;  // that a span is expected to give
  for (int32_t count = 1; count <= work_.options.max_drafts(); ++count) {
    num_tokens = 1 + work_.acceptance * num_tokens;
    Costs token{};
    token.add(slow_step(Mode::exact, pages, count + 1), 1 / num_tokens);
    token.add(fast_step(Mode::exact), count / num_tokens);
    best = std::ranges::min(best, token.total(), {}, &Bound::seconds);
  }
  return best;
}

Speed Bounds::engine(Mode mode, const ByTier& pages) const {
  if (mode == Mode::exact) return {prefill(pages), exact_token(pages)};
  const double gap = mode == Mode::dense ? 1 : work_.gap;
  Costs token{};
  token.add(slow_step(mode, pages), 1 / gap);
  token.add(fast_step(Mode::sfi), (gap - 1) / gap);
  return {prefill(pages), token.total()};
}

// Each layer ends its attention and its MLP with an all-reduce in bf16, which only prefill can
// overlap.
Speed Bounds::tensor_parallel() const {
  const int parts = weight_parts();
  const double bytes = step_bytes(whole_parameters_) / parts;
  const double num_tokens = batch_ * context_ * split_.head_parts;  // of a member's size
  const double kv_seconds = num_tokens * token_bytes_ / kv_parts() / hardware_.memory_bandwidth;
  const auto reduce = [&](double num_rows) {
    return all_reduce_seconds(num_rows * hidden_size_ * sizeof(Bf16), parts);
  };
  const Costs token{weights(batch_, bytes, parts),
                    longest_of({attention(num_tokens / parts), {kv_seconds, "KV"}}),
                    states(batch_ * split_.head_parts / parts),
                    {2 * num_layers_ * reduce(batch_), "links"}};
  return {longest_of({{prefill_flops_ / parts / hardware_.peak, "arithmetic"},
                      weights(1, bytes, parts),
                      {2 * (num_layers_ - 1) * reduce(context_), "links"}}),
          token.total()};
}

}  // namespace sfi
