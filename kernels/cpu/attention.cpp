// Cuts an attention call into tasks, and merges their results in a fixed order, so that the output
// does not depend on which thread ran what.
#include <span>
#include <utility>

#include "kernels/cpu/attention_task.h"

#include "kernels/cpu/cpu_device.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kMaxTaskQueries = 384;  // they and their sums stay in the L2 cache
constexpr int64_t kTasksPerThread = 3;
constexpr int64_t kQueriesWorthThreads = 512;

// The tasks of one set of queries, which cover its pages between them.
struct TaskRun {
  int64_t first, count;
};

// Tasks that each cover all of their group's pages. Later rows see more, so they come first.
std::vector<AttentionTask> cut_by_queries(const AttentionArgs& args, const KernelSet& kernels) {
  std::vector<AttentionTask> tasks;
  for (const AttentionGroup& group : std::span(args.groups.address(), args.groups.size())) {
    const int64_t queries = int64_t{group.num_rows} * args.heads.group_size();
    if (queries == 0) continue;
    const int64_t parts = ceil_div(queries, kMaxTaskQueries);
    const int64_t size = round_up(ceil_div(queries, parts), kBlockRows);
    const bool tiled = queries >= kernels.least_tiled_queries(args.heads);
    for (int64_t first = (queries - 1) / size * size; first >= 0; first -= size) {
      for (int64_t kv_head = 0; kv_head < args.heads.num_kv_heads; ++kv_head) {
        tasks.push_back({&args, &group, kv_head, first, std::min(size, queries - first), 0,
                         group.num_pages, tiled, 0});
      }
    }
  }
  return tasks;
}

// Splits tasks by pages until every thread has several of about the same size.
std::vector<TaskRun> cut_by_pages(std::vector<AttentionTask>& tasks, int64_t num_threads) {
  int64_t total = 1;
  for (const AttentionTask& task : tasks) total += task.num_queries * task.end_page;
  const int64_t wanted = num_threads == 1 ? 1 : kTasksPerThread * num_threads;
  std::vector<AttentionTask> pieces;
  std::vector<TaskRun> runs;
  for (const AttentionTask& task : tasks) {
    const int64_t pages = task.end_page;
    int64_t count = ceil_div(task.num_queries * pages * wanted, total);
    if (count > 1) count = round_up(count, 2);
    count = std::clamp<int64_t>(count, 1, std::max<int64_t>(pages, 1));
    runs.push_back({std::ssize(pieces), count});
    for (int64_t i = 0; i < count; ++i) {
      AttentionTask& piece = pieces.emplace_back(task);
      piece.first_page = pages * i / count;
      piece.end_page = pages * (i + 1) / count;
    }
  }
  tasks = std::move(pieces);
  return runs;
}

void merge_results(std::span<const AttentionTask> run, const float* results) {
  const AttentionTask& first = run.front();
  const AttentionArgs& args = *first.args;
  for (int64_t query = 0; query < first.num_queries; ++query) {
    HeadPartial partial(args.heads, args.partials.address(), first.row(query).partial_index,
                        first.head(query));
    if (!args.needs_outputs) partial.head_dim = 0;
    for (const AttentionTask& task : run) {
      const float* result = results + task.result_offset + query * (task.head_dim() + 1);
      if (args.merge || &task != &first) {
        partial.merge(result, result[task.head_dim()]);
      } else {
        partial.assign(result, result[task.head_dim()]);
      }
    }
  }
}

}  // namespace

void CpuDevice::attend(const AttentionArgs& args) {
  if (args.heads.head_dim % kSizeMultiple != 0) {
    PlainDevice::attend(args);
    return;
  }
  std::vector<AttentionTask> tasks = cut_by_queries(args, context_.kernels);
  const std::vector<TaskRun> runs = cut_by_pages(tasks, context_.threads.count());
  int64_t num_results = 0;
  for (AttentionTask& task : tasks) {
    task.result_offset = num_results * (args.heads.head_dim + 1);
    num_results += task.num_queries;
  }
  float* results = context_.shared.get(num_results * (args.heads.head_dim + 1));

  context_.threads.for_each(std::ssize(tasks), [&](int64_t index, Scratch& scratch) {
    const AttentionTask& task = tasks[index];
    (task.tiled ? run_tiled_task : run_decode_task)(context_.kernels, task, scratch,
                                                    results + task.result_offset);
  });
  const int64_t grain = num_results < kQueriesWorthThreads ? std::ssize(runs) + 1 : 1;
  context_.threads.for_ranges(std::ssize(runs), grain, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t i = begin; i < end; ++i) {
      merge_results(std::span(tasks).subspan(runs[i].first, runs[i].count), results);
    }
  });
}

void CpuDevice::score_blocks(const ScoreBlocksArgs& args) {
  if (args.means.heads.head_dim % kSizeMultiple != 0) {
    PlainDevice::score_blocks(args);
    return;
  }
  AttentionArgs doubled = args.means;
  doubled.scale *= 2;
  std::vector<AttentionTask> tasks = cut_by_queries(doubled, context_.kernels);
  cut_by_pages(tasks, context_.threads.count());
  int64_t size = 0;
  for (AttentionTask& task : tasks)
    task.result_offset =
        std::exchange(size, size + (task.end_page - task.first_page) * kPageTokens);
  float* parts = context_.shared.get(size);
  context_.threads.for_each(std::ssize(tasks), [&](int64_t index, Scratch& scratch) {
    run_scoring_task(context_.kernels, args, tasks[index], scratch,
                     parts + tasks[index].result_offset);
  });

  const BlockPlaces& places = args.places;
  std::fill_n(args.scores.address(), args.scores.size(), 0.0F);
  for (const AttentionTask& task : tasks) {
    const int64_t run = task.group - args.means.groups.address();
    float* scores =
        args.scores.address() + (run * places.num_kv_heads + task.kv_head) * places.line_size();
    const int64_t first = task.first_page * kPageTokens;
    const int64_t end = std::min<int64_t>(task.end_page * kPageTokens, places.num_candidates(run));
    for (int64_t block = first; block < end; ++block)
      scores[block] += parts[task.result_offset + block - first];
  }
  find_best_blocks(args);
}

}  // namespace sfi::cpu
