#include "tests/support/cluster.h"

#include <future>

#include "comm/in_process.h"
#include "coordinator/engine/run_rank.h"
#include "kvstore/kv_identity.h"

namespace sfi::test {

void run_as_threads(int num_ranks, const std::function<void(Job&)>& body) {
  const std::vector<std::unique_ptr<Job>> jobs = make_in_process_jobs(num_ranks);
  std::vector<std::future<void>> ranks;
  ranks.reserve(num_ranks);
  for (const auto& job : jobs)
    ranks.push_back(std::async(std::launch::async, body, std::ref(*job)));
  for (std::future<void>& rank : ranks) rank.get();
}

void with_engine(const Checkpoint& checkpoint, const ClusterSettings& settings,
                 const std::function<void(Engine&)>& client) {
  const Vocabulary vocabulary = Vocabulary::of(checkpoint);
  const Split split = Split::required(checkpoint.config(), settings.num_ranks, settings.group_size);
  std::vector<OwnWeights> shares;
  std::vector<Digest> identities;
  for (int member = 0; member < split.group_size; ++member) {
    const Share share{split, member};
    const OwnWeights& own = shares.emplace_back(checkpoint.own_weights({share, settings.weights}));
    if (settings.kv_dir)
      identities.push_back(kv_identity(share.cut(checkpoint.config()), own.weights(), 1));
  }
  const ByTier pages{settings.pool_pages, settings.host_pages, settings.disk_pages};
  run_as_threads(settings.num_ranks, [&](Job& job) {
    const Share share = Mesh(job.hosts(), split).share_of(job.rank());
    const ModelConfig config = share.cut(checkpoint.config());
    const HostWeights& weights = shares[share.member].weights();
    EngineSettings engine = settings.engine;
    engine.fit_to(config, weights, settings.num_ranks, pages, split);
    engine.max_context = config.max_context();
    ControlChannel control(job, Seconds(60));
    std::unique_ptr<Device> device = settings.device.make(1);
    if (settings.wrap_device) device = settings.wrap_device(std::move(device));
    if (settings.observations != nullptr) {
      device = std::make_unique<SpyDevice>(std::move(device), *settings.observations);
    }
    std::unique_ptr<TensorTransport> transport =
        settings.device.open_tensors(job, *device, control, split.group_size);
    if (settings.wrap_transport) transport = settings.wrap_transport(std::move(transport));
    Links links(*device, job, control, std::move(transport), split);
    StoreSettings store{pages};
    if (settings.kv_dir) {
      store.disk = {std::make_shared<KvFolder>(*settings.kv_dir, job.rank(), job.size()),
                    member_identity(identities, share.head_part())};
    } else if (settings.disk_pages > 0) {
      store.disk = {std::make_shared<KvFolder>(std::filesystem::temp_directory_path())};
    }
    if (settings.change_store) settings.change_store(job.rank(), store);
    device->prepare_attention(config.heads);
    Instruments instruments(*device, config);
    Worker worker({*device, control, links, config, weights, vocabulary, store, &instruments});
    run_rank(worker, control, engine, client);
    if (settings.at_exit) settings.at_exit();
  });
}

std::vector<Token> Recorder::ids() const {
  std::vector<Token> all;
  all.reserve(tokens.size());
  for (const GeneratedToken& token : tokens) all.push_back(token.sampled.chosen.token);
  return all;
}

std::vector<std::shared_ptr<Recorder>> generate_all(Engine& engine,
                                                    const std::vector<SequenceRequest>& requests) {
  std::vector<std::shared_ptr<Recorder>> recorders;
  std::vector<Submission> submissions;
  submissions.reserve(requests.size());
  for (const SequenceRequest& request : requests) {
    submissions.push_back({request, recorders.emplace_back(std::make_shared<Recorder>())});
  }
  engine.submit(std::move(submissions));
  for (const auto& recorder : recorders) recorder->outcome = recorder->wait();
  return recorders;
}

std::shared_ptr<Recorder> generate(const Checkpoint& checkpoint, const ClusterSettings& settings,
                                   const SequenceRequest& request) {
  std::shared_ptr<Recorder> recorder;
  with_engine(checkpoint, settings,
              [&](Engine& engine) { recorder = generate_all(engine, {request})[0]; });
  return recorder;
}

void force_tokens(Observations& observations, int64_t prompt_end,
                  const std::vector<Token>& tokens) {
  auto position = static_cast<int32_t>(prompt_end - 1);
  for (const Token token : tokens) observations.forced[position++] = token;
}

}  // namespace sfi::test
