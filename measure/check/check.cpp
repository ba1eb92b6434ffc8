#include "measure/check/check.h"

#include <cmath>

#include "coordinator/engine/run_rank.h"
#include "measure/bench/stopwatch.h"
#include "measure/check/sparse_trial.h"
#include "measure/instruments.h"
#include "measure/random_model.h"
#include "model/own_weights.h"

namespace sfi {
namespace {

constexpr int32_t kAnswerTokens = 8;

// The check sends one such request per rank, so that every rank decodes.
SequenceRequest request_for(int index, int num_ranks, const CheckSize& size, int64_t vocabulary) {
  SequenceRequest request{.settings = {.options = {.mode = Mode::sfi,
                                                   .recent = 16,
                                                   .budget = 48,
                                                   .recall = 40,
                                                   .min_gap = 5,
                                                   .max_gap = 5,
                                                   .selector = kAuthorsSelector},
                                       .sampling = {.temperature = 1,
                                                    .top_p = 0.9F,
                                                    .top_k = 100,
                                                    .seed = 1,
                                                    .logprobs = true,
                                                    .num_top_logprobs = 3},
                                       .max_tokens = kAnswerTokens,
                                       .penalties = {.frequency = 0.5F, .repetition = 1.5F}},
                          .edits = std::make_shared<std::vector<LogitEdit>>(1, LogitEdit{3, 2, 1})};
  request.prompt = random_prompt(size.prompt_tokens, index, vocabulary);
  prepend_synthetic(request, num_ranks * kPageTokens);
  return request;
}

// Runs the model on all ranks. Rank 0 returns every sequence's tokens, and the others nothing.
std::vector<TokenLogprob> run_model(Device& device, ControlChannel& control, Links& links,
                                    const RandomModel& model, const CheckSize& size) {
  const Share& share = links.group.share();
  const ModelConfig config = share.cut(model.config());
  const OwnWeights own(model.weights(), {share, size.weights});
  const HostWeights& weights = own.weights();
  const int num_ranks = links.ring.size();
  const int64_t own_pages = ceil_div(size.prompt_tokens + kAnswerTokens, kPageTokens);
  // The huge latency target makes chunk sizes independent of timing, so both runs use the same.
  EngineSettings settings{.scheduler = {.max_running = num_ranks, .latency_target = 1e6},
                          .max_context = kMaxPositions,
                          .max_queued_requests = num_ranks};
  const int64_t sketch_pages = SketchPlaces::of(config.heads, PageLayout(config).num_lists())
                                   .num_pool_pages(num_ranks + own_pages);
  const ByTier pages{.device = num_ranks + 2 * own_pages + 2 + sketch_pages +
                               StateLayout(config).live_pages(kMaxPositions, false)};
  settings.fit_to(config, weights, control.size(), pages, share.split);
  const Vocabulary vocabulary{std::vector<bool>(model.config().vocab_size - 1), {}};
  Instruments instruments(device, config);
  std::unique_ptr<Worker> worker;
  control.agree([&] {
    worker = std::make_unique<Worker>(
        WorkerParts{device, control, links, config, weights, vocabulary, {pages}, &instruments});
  });
  std::vector<TokenLogprob> all;
  run_rank(*worker, control, settings, [&](Engine& engine) {
    std::vector<std::shared_ptr<Stopwatch>> watches(num_ranks);
    std::vector<Submission> submissions(num_ranks);
    for (int i = 0; i < num_ranks; ++i) {
      watches[i] = std::make_shared<Stopwatch>();
      submissions[i] = {request_for(i, num_ranks, size, vocabulary.size()), watches[i]};
    }
    engine.submit(std::move(submissions));
    for (const auto& watch : watches) {
      watch->wait();
      for (const Stopwatch::Step& step : watch->steps) all.push_back(step.token.sampled.chosen);
    }
  });
  return all;
}

// Calls the merge and pack kernels directly, because the model's run does not check them: the
// communicator merges on the unchecked device, and only long chunks are packed.
void try_ring_kernels(Device& device, const HeadShape& heads) {
  DeviceArray<float> array(device);
  const DeviceSpan<float> both = array.assign(random_floats(6 * partial_size(heads), 2, 0));
  device.merge({heads, both.first(both.size() / 2), both.subspan(both.size() / 2)});
  DeviceArray<std::byte> packed(device);
  PackArgs args{{both, 6, partial_size(heads)}, heads.query_size()};
  args.packed = packed.resize(args.packed_bytes());
  device.pack(args);
  device.unpack(args);
}

}  // namespace

std::map<std::string, Agreement> check_kernels(const CheckedRanks& ranks, const CheckSize& size) {
  RandomModel model(size.heads, size.num_layers, size.has_experts, ranks.group_size,
                    size.first_mixer);
  if (size.is_fp8) model.store_in_fp8();
  if (size.is_mxfp4) model.store_in_mxfp4();
  const std::unique_ptr<Links> links =
      ranks.connect(Split::required(model.config(), ranks.control.size(), ranks.group_size));
  CheckedDevice checked(ranks.device);
  try_ring_kernels(checked, size.heads);
  if (size.tries_sparse_prefill) {
    try_sparse_kernels(checked, {2, 1, size.heads.head_dim, size.heads.kv_type},
                       {.first_run = 3, .num_runs = 1, .num_kv_heads = 1}, 1);
  }
  const std::vector<TokenLogprob> expected = run_model(checked, ranks.control, *links, model, size);
  const std::vector<TokenLogprob> actual =
      run_model(ranks.device, ranks.control, *links, model, size);
  std::map<std::string, Agreement> agreements = checked.agreements();
  for (size_t i = 0; i < expected.size(); ++i) {
    Agreement& whole = agreements["small model, end to end"];
    const bool same = actual[i].token == expected[i].token &&
                      std::abs(actual[i].logprob - expected[i].logprob) <= 1e-4;
    ++whole.num_values;
    whole.num_wrong += int{!same};
  }
  return agreements;
}

void require_agreement(const Device& device, const std::map<std::string, Agreement>& agreements) {
  std::string wrong;
  for (const auto& [kernel, agreement] : agreements) {
    if (agreement.num_wrong > 0) wrong += (wrong.empty() ? "" : "; ") + kernel;
  }
  if (wrong.empty()) return;
  refuse(
      "wrong results on {} in: {}. Nothing will be served on it: put the output of `sfi check` in "
      "a bug report, and meanwhile try another --device",
      device.description(), wrong);
}

}  // namespace sfi
