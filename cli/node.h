#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "cli/held_models.h"
#include "cli/last_resort.h"
#include "cli/resources.h"
#include "cli/tiers.h"
#include "coordinator/api/routes/routes.h"
#include "kernels/cuda_loader.h"
#include "measure/check/check.h"
#include "measure/random_checkpoint.h"

namespace sfi {

inline constexpr const char* kDefaultModel = "ibm-granite/granite-4.0-350m";

struct NodeSettings {
  std::string model = kDefaultModel;
  std::optional<std::string> served_model_name;
  bool chats = true;                              // whether to load the chat template
  std::optional<std::string> chat_template;       // a file, or the text
  std::optional<std::string> template_variables;  // JSON
  std::optional<std::string> rope_scaling;
  KvType kv_type = KvType::bf16;
  WeightType weight_type = WeightType::stored;
  std::optional<std::string> trace_file;
  std::optional<int64_t> max_context;
  std::string device = "auto";
  std::optional<int> group_size;
  std::optional<int> threads;
  TierSettings tiers;
  double peer_timeout = 60;
  SfiOptions options;
  RequestLimits limits;
  std::optional<int64_t> max_chunk_rows;
  EngineSettings engine;  // the limits that flags set; the node fills in the rest

  Storage storage() const { return {weight_type, kv_type, tiers.sizes}; }
};

// Sets up one rank. Every rank makes the same calls, and a failure on any is thrown on all.
class Node {
 public:
  // Joins the other ranks and opens the device.
  Node(Job& job, NodeSettings settings);

  bool is_first() const { return control_.rank() == 0; }
  ControlChannel& control() { return control_; }
  Device& device() { return *device_; }
  bool has_gpu() const { return cuda_.has_value(); }
  // Runs `step` on rank 0 while the others wait.
  void on_first_rank(const std::function<void()>& step);

  // Valid once there is a model.
  const Mesh& mesh() const { return mesh_; }
  // The first call opens and tests the transport between the ranks' devices. Later calls reuse it,
  // and must be for groups of the same size.
  std::unique_ptr<Links> connect(const Split& split);
  CheckedRanks checked_ranks(int group_size);
  // A short form of `sfi check`, with heads like the model's.
  void check_device();

  // Opens the folder for stored pages: --kv-dir if given, else the `usual` path as rank 0 gives it.
  void open_kv_folder(const std::filesystem::path& usual, Keeping keeping);
  // The same, with the default folder that all commands except `serve` share.
  void open_kv_folder(Keeping keeping);

  // Downloads the checkpoint once for each host, and reads it.
  const ServedModel& load_model();
  // The same with random weights, for which the model's config is enough.
  const ServedModel& make_random_model();

  std::vector<RankInfo> describe_ranks();

  // Runs the worker, and `client` on rank 0, until the client returns.
  void run(int64_t max_context, const std::function<void(Engine&)>& client);
  // For measurements: `driver` runs on rank 0 and may start the engine any number of times.
  void run_many(int64_t max_context, const std::function<void(const RunEngine&)>& driver);

 private:
  void open_device();
  void open_gpu(const std::vector<std::string>& uuids);
  std::unique_ptr<Device> open_cpu();
  int count_threads() const;

  void take_checkpoint(std::unique_ptr<Checkpoint> checkpoint);
  void form_groups();
  void load_chat_template(const std::filesystem::path& folder);
  int64_t choose_max_context() const;
  void log_budget(const HeldModel& model, const ByTier& pages) const;
  void run(int64_t max_context, const Storage& storage, bool measures,
           const std::function<void(Engine&, const HeldModel&)>& client);

  Job& job_;
  NodeSettings settings_;
  ControlChannel control_;
  LastResort last_resort_{control_};  // outlives the device, whose closing may block
  HostShare share_;
  std::optional<CudaLibrary> cuda_;  // if the device is a GPU
  std::unique_ptr<Device> device_;
  std::shared_ptr<TensorTransport> transport_;
  Mesh mesh_{control_.hosts()};
  std::optional<RandomCheckpoint> random_checkpoint_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<ServedModel> model_;
  std::optional<HeldModels> held_;
  std::vector<Storage> logged_;
  std::shared_ptr<KvFolder> kv_folder_;  // null if this rank has no folder for pages
};

}  // namespace sfi
