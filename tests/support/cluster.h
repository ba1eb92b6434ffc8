// The whole engine, with ranks as threads.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "coordinator/engine/engine.h"
#include "kvstore/page_store.h"
#include "measure/instruments.h"
#include "model/checkpoint.h"
#include "tests/support/devices.h"
#include "tests/support/spy_device.h"

namespace sfi::test {

// Runs `body` on a thread for each rank, and throws what the lowest failing rank threw.
void run_as_threads(int num_ranks, const std::function<void(Job&)>& body);

struct ClusterSettings {
  int num_ranks = 1;
  int group_size = 1;
  int64_t pool_pages = 32;  // in device memory
  int64_t host_pages = 0, disk_pages = 0;
  std::optional<std::filesystem::path> kv_dir;  // without it, the disk tier is temporary
  std::function<void(int rank, StoreSettings&)> change_store;
  std::function<std::unique_ptr<Device>(std::unique_ptr<Device>)> wrap_device;
  WeightType weights = WeightType::stored;
  DeviceKind device = precise_device_kind();
  Observations* observations = nullptr;  // puts a SpyDevice on every rank
  std::function<std::unique_ptr<TensorTransport>(std::unique_ptr<TensorTransport>)> wrap_transport;
  std::function<void()> at_exit;  // runs on each rank's thread
  // For its limits. By default no chunk depends on measured time, so runs repeat exactly.
  EngineSettings engine{.scheduler = {.latency_target = 1e6}};
};

void with_engine(const Checkpoint& checkpoint, const ClusterSettings& settings,
                 const std::function<void(Engine&)>& client);

class Recorder : public WaitingListener {
 public:
  bool on_token(const GeneratedToken& token) override {
    tokens.push_back(token);
    return !on_each || on_each(token);
  }

  std::vector<Token> ids() const;

  std::function<bool(const GeneratedToken&)> on_each;
  std::vector<GeneratedToken> tokens;
  Outcome outcome;
};

// Submits the requests together, and waits for them all.
std::vector<std::shared_ptr<Recorder>> generate_all(Engine& engine,
                                                    const std::vector<SequenceRequest>& requests);

// Runs one request on a cluster of its own.
std::shared_ptr<Recorder> generate(const Checkpoint& checkpoint, const ClusterSettings& settings,
                                   const SequenceRequest& request);

// Makes the spies' sequence say `tokens` after a prompt that ends at `prompt_end`.
void force_tokens(Observations& observations, int64_t prompt_end, const std::vector<Token>& tokens);

}  // namespace sfi::test
