#include "measure/check/sparse_trial.h"

#include <cmath>

#include "kernels/cpu/stored_rows.h"
#include "measure/random_model.h"
#include "worker/sparse_tables.h"

namespace sfi {
namespace {

// The summaries come first, and hold NaN until they are written.
std::vector<Bf16> random_pool(const HeadShape& heads, int64_t num_summary_rows, int64_t num_rows) {
  std::vector<Bf16> pool((num_summary_rows + num_rows) * heads.kv_row_size(), to_bf16(NAN));
  for (int64_t row = 0; row < num_rows; ++row) {
    std::vector<float> values = random_floats(heads.head_dim, 0.7, row);
    const std::vector<float> means = random_floats(heads.head_dim, 0.7, ~(row / kBlockTokens));
    std::ranges::transform(values, means, values.begin(), std::plus());
    cpu::store_row(heads, values.data(), 0, &pool[(num_summary_rows + row) * heads.kv_row_size()]);
  }
  return pool;
}

}  // namespace

std::vector<float> try_sparse_kernels(Device& device, const HeadShape& heads,
                                      const BlockPlaces& places, float threshold) {
  const int32_t num_pages = places.num_seen(places.num_runs - 1) / kBlocksPerPage;
  const int32_t num_rows = places.num_runs * kPageTokens;
  const int64_t page_rows = int64_t{2} * heads.num_kv_heads * kPageTokens;
  const int64_t page_size = page_rows * heads.kv_row_size();
  std::vector<int64_t> summaries(ceil_div(num_pages, kPagesPerSummary));
  for (int64_t index = 0; int64_t& offset : summaries) offset = index++ * page_size;
  std::vector<AttentionRow> rows(num_rows);
  for (int32_t i = 0; i < num_rows; ++i)
    rows[i] = {i * heads.query_size(), i, places.first_run * kPageTokens + i};
  std::vector<AttentionPage> pages(num_pages);
  std::vector<KvMove> moves(num_pages);
  for (int32_t i = 0; i < num_pages; ++i) {
    pages[i] = {(std::ssize(summaries) + i) * page_size,
                (places.first_own + i * places.num_ranks) * kPageTokens, kPageTokens, i};
    moves[i] = summary_move(heads, pages[i], summaries);
  }

  DeviceArray<Bf16> pool(device);
  DeviceArray<KvMove> device_moves(device);
  pool.assign(random_pool(heads, std::ssize(summaries) * page_rows, num_pages * page_rows));
  device.summarize({heads, pool.span(), pool.span(), device_moves.assign(moves)});

  DeviceArray<float> queries(device), partials(device), lse(device), scores(device), best(device);
  queries.assign(random_floats(num_rows * heads.query_size(), 1, 1));
  partials.assign(std::vector<float>(num_rows * partial_size(heads)));
  DeviceAttentionTables tables(device);
  const auto over = [&](const AttentionTables& listed) {
    AttentionArgs args = tables.upload(listed);
    args.heads = heads;
    args.queries = queries.span();
    args.kv = pool.span();
    args.scale = heads.usual_scale();
    return args;
  };
  AttentionArgs args = over(runs_over_means(places, rows, summaries));
  const int64_t num_scores = places.num_lines() * places.line_size();
  std::vector<float> sums = random_floats(num_rows * partial_size(without_outputs(heads)), 0.3, 2);
  for (float& sum : sums) sum += 6;
  device.score_blocks({places, args, lse.assign(sums),
                       scores.assign(std::vector<float>(num_scores)),
                       best.resize(places.num_lines())});
  std::vector<float> results = download(device, scores.span());
  std::ranges::copy(download(device, best.span()), std::back_inserter(results));

  DeviceArray<BlockUse> uses(device);
  DeviceArray<int32_t> num_whole(device);
  device.choose_blocks({places, scores.assign(random_floats(num_scores, 1, 3)),
                        best.assign(random_floats(places.num_ranks * places.num_lines(), 1, 4)),
                        threshold, 4 * places.first_run, uses.resize(num_scores),
                        num_whole.resize(places.num_lines())});
  for (const int32_t count : download(device, num_whole.span()))
    results.push_back(static_cast<float>(count));
  for (const bool of_means : {true, false}) {
    if (!of_means) args = over(runs_over(places, rows, pages));
    args.partials = partials.span();
    args.merge = !of_means;
    args.choice = {uses.span(), places.line_size(), of_means};
    device.attend(args);
    std::ranges::copy(download(device, partials.span()), std::back_inserter(results));
  }
  return results;
}

}  // namespace sfi
