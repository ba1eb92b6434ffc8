#include "cli/node.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/default_folders.h"
#include "cli/sameness.h"
#include "comm/nccl_loader.h"
#include "comm/wire.h"
#include "common/log.h"
#include "common/machine.h"
#include "common/text_file.h"
#include "coordinator/engine/chunk_sizes.h"
#include "coordinator/engine/default_split.h"
#include "coordinator/engine/kv_budget.h"
#include "coordinator/engine/run_rank.h"
#include "kernels/cpu/cpu_device.h"
#include "measure/instruments.h"
#include "model/hub.h"
#include "model/outline.h"

namespace sfi {

Node::Node(Job& job, NodeSettings settings)
    : job_(job),
      settings_(std::move(settings)),
      control_(job, Seconds(settings_.peer_timeout)),
      share_(wire::all_gather(control_, Placement{host_name(), allowed_cpus()}), job.rank()) {
  require_same_flags(control_.assembly(), settings_);
  control_.agree([&] {
    check_options(settings_.options);
    check_group_size(job.size(), settings_.group_size.value_or(1));
  });
  on_first_rank([&] {
    if (settings_.trace_file)
      settings_.engine.trace = std::make_shared<TraceFile>(*settings_.trace_file, job.size());
  });
  open_device();
}

// Opens a GPU or the CPU. The ranks decide together, since all must use the same kind of device.
void Node::open_device() {
  std::vector<std::string> uuids;
  try {
    if (settings_.device != "cpu") {
      control_.agree([&] {
        cuda_ = CudaLibrary::load();
        uuids = cuda_->list_gpus();
      });
      open_gpu(uuids);
      if (is_first() && settings_.device == "auto")
        log_info("--device auto chose CUDA: every rank has a GPU");
      return;
    }
  } catch (const InputError& error) {
    if (settings_.device == "cuda") throw;
    const std::vector<std::string> sightings =
        control_.all_gather(!uuids.empty() || driver_shows_gpu() ? "gpu" : "");
    if (std::ranges::count(sightings, "gpu") > 0) {
      refuse("{}. This job can see a GPU, so it runs on the CPU only with --device cpu",
             error.what());
    }
    if (is_first()) log_info("--device auto chose the CPU: {}", error.what());
  }
  cuda_.reset();
  device_ = open_cpu();
}

// A scheduler may show each rank different GPUs under the same numbers, so ranks compare UUIDs.
void Node::open_gpu(const std::vector<std::string>& uuids) {
  const std::vector<std::vector<std::string>> by_rank = wire::all_gather(control_, uuids);
  std::vector<std::vector<std::string>> visible;
  for (int rank = 0; rank < control_.size(); ++rank) {
    if (control_.hosts()[rank] == control_.hosts()[control_.rank()])
      visible.push_back(by_rank[rank]);
  }
  control_.agree([&] {
    const std::optional<int> index = choose_gpu(visible, share_.local_rank);
    // With NCCL_HOSTID, NCCL treats ranks as separate hosts and lets them share a GPU, for tests.
    if (!index && !environment_variable("NCCL_HOSTID")) {
      refuse(
          "{} ranks are on this host, and earlier ones have taken the {} GPU(s) that this one "
          "sees: start one rank for each GPU, and check CUDA_VISIBLE_DEVICES",
          share_.num_local_ranks, uuids.size());
    }
    device_ =
        cuda_->open_device(index.value_or(share_.local_rank % static_cast<int>(uuids.size())));
  });
}

std::unique_ptr<Links> Node::connect(const Split& split) {
  const bool is_new = !transport_;
  if (is_new) {
    transport_ = cuda_ ? open_nccl(*cuda_, *device_, control_, split.group_size)
                       : job_.open_tensors(*device_, control_);
    Communicator all_ranks(*device_, control_, transport_);
    control_.agree([&] { all_ranks.verify(); });
  }
  auto links = std::make_unique<Links>(*device_, job_, control_, transport_, split);
  if (is_new && !split.is_whole()) control_.agree([&] { links->group.verify(); });
  return links;
}

CheckedRanks Node::checked_ranks(int group_size) {
  return {*device_, control_, group_size, [this](const Split& split) { return connect(split); }};
}

void Node::check_device() {
  const HeadShape& own = checkpoint_->config().heads;
  const Split& split = mesh_.split();
  const int num_kv_heads =
      split.is_whole() ? std::min(own.num_kv_heads, kExclusivityMinHeads) : split.head_parts;
  const bool has_experts = checkpoint_->config().experts() != nullptr;
  const bool all_rotate = std::ranges::all_of(
      checkpoint_->config().layers, [](const LayerSpec& layer) { return layer.attention.rotates; });
  Mixer first_mixer = checkpoint_->config().has_state() ? Mixer::delta : Mixer::full;
  if (checkpoint_->config().window > 0) first_mixer = Mixer::window;
  const auto agreements = check_kernels(
      checked_ranks(split.group_size),
      {.heads = {num_kv_heads * own.group_size(), num_kv_heads, own.head_dim, own.kv_type},
       .num_layers = has_experts || !all_rotate || first_mixer != Mixer::full ? 2 : 1,
       .has_experts = has_experts,
       .weights = settings_.weight_type,
       .is_fp8 = checkpoint_->config().fp8.has_value(),
       .is_mxfp4 = has_experts && checkpoint_->config().experts()->is_mxfp4,
       .first_mixer = first_mixer});
  control_.agree([&] { require_agreement(*device_, agreements); });
}

int Node::count_threads() const {
  return settings_.threads.value_or(
      share_.default_threads(count_cores(allowed_cpus()), cgroup_limits().cpus));
}

std::unique_ptr<Device> Node::open_cpu() {
  const std::vector<int> cpus = allowed_cpus();
  const int num_cores = count_cores(cpus);
  const int threads = count_threads();
  if (is_first() && num_cores == 1 && online_cpus() > share_.num_local_ranks * std::ssize(cpus)) {
    log_warning(
        "this rank is bound to one core of a larger machine: launch with `mpirun --bind-to "
        "none` to use the others");
  } else if (is_first() && threads > 1 && threads * share_.ranks_on_my_cpus > std::ssize(cpus)) {
    log_warning("{} rank(s) of {} threads share {} CPU(s), which is slow: lower --threads",
                share_.ranks_on_my_cpus, threads, cpus.size());
  }
  return cpu::make_cpu_device(threads);
}

void Node::on_first_rank(const std::function<void()>& step) {
  control_.agree([&] {
    if (is_first()) step();
  });
}

const ServedModel& Node::load_model() {
  HubSettings hub = HubSettings::from_environment();
  std::filesystem::path folder;
  control_.agree([&] {
    if (share_.local_rank == 0) folder = resolve_model(settings_.model, hub);
  });
  hub.offline = true;
  control_.agree([&] {
    if (folder.empty()) folder = resolve_model(settings_.model, hub);
    take_checkpoint(
        std::make_unique<Checkpoint>(folder, settings_.rope_scaling, settings_.kv_type));
  });
  if (control_.size() > 1) require_same_checkpoint(control_.assembly(), folder, *checkpoint_);
  form_groups();
  if (control_.size() > 1) {
    const HeldModel model = held_->hold(settings_.storage());
    require_same_weights(control_.assembly(), mesh_, control_.rank(), *checkpoint_, model.weights,
                         held_->identify_share(model));
  }
  if (settings_.chats) on_first_rank([&] { load_chat_template(folder); });
  const std::string& reason = checkpoint_->config().max_context_reason;
  if (is_first() && !reason.empty()) log_warning("{}", reason);
  return *model_;
}

const ServedModel& Node::make_random_model() {
  control_.agree([&] {
    const ModelOutline outline =
        ModelOutline::load(resolve_config(settings_.model, HubSettings::from_environment()),
                           settings_.rope_scaling, settings_.kv_type);
    const bool is_copied = cuda_ || settings_.group_size > 1;
    take_checkpoint(random_checkpoint_.emplace(outline.config, is_copied).open());
  });
  form_groups();
  return *model_;
}

void Node::take_checkpoint(std::unique_ptr<Checkpoint> checkpoint) {
  checkpoint_ = std::move(checkpoint);
  device_->check_supports(checkpoint_->config());
  fit_prompt_rows(settings_.options, checkpoint_->config());
  model_ = std::make_unique<ServedModel>(
      ServedModel{settings_.served_model_name.value_or(settings_.model), *checkpoint_,
                  settings_.options, choose_max_context(), settings_.limits});
}

// A CPU can run weights that do not fit, by reading them from the disk again and again.
void Node::form_groups() {
  const ModelOutline model{checkpoint_->config(),
                           settings_.weight_type == WeightType::int8
                               ? DType::int8
                               : checkpoint_->weights().at(Role::embedding).values.type};
  Split split;
  if (settings_.group_size) {
    control_.agree(
        [&] { split = Split::required(model.config, control_.size(), *settings_.group_size); });
  } else {
    RankRoom own{available_memory_bytes() / share_.num_local_ranks, share_.num_local_ranks};
    control_.agree([&] {
      if (cuda_) own = RankRoom::of(device_->own_memory().value());
    });
    const std::optional<int64_t> kv_bytes =
        wire::all_gather(control_, settings_.tiers.sizes.device).front();
    const SplitChoice choice =
        choose_split(model, control_.size(), wire::all_gather(control_, own), kv_bytes);
    if (!choice.fits && cuda_) refuse("{}, or free the GPU of other programs", choice.reason);
    split = choice.split;
    if (is_first() && !choice.fits) log_warning("{}", choice.reason);
    if (is_first() && choice.fits && control_.size() > 1)
      log_info("chose --tensor-parallel {}, since {}", split.group_size, choice.reason);
  }
  // The system would grant each rank its copy, and then end one of them without a message.
  control_.agree([&] {
    const int64_t copies = share_.num_local_ranks * own_copy_bytes(model, split);
    if (copies <= available_memory_bytes()) return;
    refuse(
        "this host's {} rank(s) copy {} of weights into its memory, which has {} free: start fewer "
        "ranks on each host, or split the weights over more with --tensor-parallel",
        share_.num_local_ranks, format_bytes(copies), format_bytes(available_memory_bytes()));
  });
  mesh_ = Mesh(control_.hosts(), split);
  if (const int count = mesh_.count_spread_groups(control_.hosts()); count > 0 && is_first()) {
    log_warning(
        "{} group(s) span hosts, so their fast steps use the network: start a multiple of {} ranks "
        "on each host, if the weights allow it",
        count, split.group_size);
  }
  held_.emplace(control_, mesh_, *checkpoint_, settings_.threads.value_or(share_.own_cpus()));
}

void Node::load_chat_template(const std::filesystem::path& folder) {
  std::optional<std::string> source = settings_.chat_template;
  const bool is_text = source && (source->find("{{") != std::string::npos ||
                                  source->find("{%") != std::string::npos);
  if (source && !is_text) source = read_text_file(*source);
  model_->chat_template = ChatTemplate::load(folder, source);
  if (!settings_.template_variables) return;
  const Json parsed = parse_json(*settings_.template_variables, "--chat-template-kwargs");
  if (!parsed.is_object()) JsonField(parsed, "--chat-template-kwargs").reject_as_not("an object");
  model_->template_variables = jinja::Value::from_json(*settings_.template_variables).items();
}

std::vector<RankInfo> Node::describe_ranks() {
  std::vector<RankInfo> ranks;
  for (const std::string& device : control_.all_gather(device_->description()))
    ranks.push_back({control_.hosts()[ranks.size()], device});
  return ranks;
}

int64_t Node::choose_max_context() const {
  const ModelConfig& config = checkpoint_->config();
  const int64_t limit = config.max_context();
  const int64_t wanted = settings_.max_context.value_or(limit);
  if (wanted <= limit) return wanted;
  const std::string remedy =
      config.rotary.is_scaled
          ? "give --rope-scaling the present scheme with a larger factor"
          : fmt::format(R"(add --rope-scaling '{{"rope_type": "yarn", "factor": {}}}')",
                        ceil_div(wanted, limit));
  refuse(
      "--max-context {} is past the checkpoint's limit of {} tokens{}. To stretch it, at some cost "
      "in quality, {}",
      wanted, limit,
      config.max_context_reason.empty() ? "" : " (" + config.max_context_reason + ")", remedy);
}

void Node::open_kv_folder(const std::filesystem::path& usual, Keeping keeping) {
  kv_folder_ =
      take_kv_folder(control_, settings_.tiers, control_.all_gather(usual).front(), keeping);
}

void Node::open_kv_folder(Keeping keeping) { open_kv_folder(default_kv_folder(), keeping); }

void Node::log_budget(const HeldModel& model, const ByTier& pages) const {
  const ModelConfig& config = model.config;
  log_info("{} ({}, {} layers, {} of weights{}) on {}: {}", settings_.model, config.model_type,
           config.num_layers(), format_bytes(model.weights.total_bytes()),
           model.split.is_whole() ? "" : " on each rank",
           describe_layout(control_.size(), model.split.group_size), device_->description());
  if (model.split.num_sharers() > 1) {
    log_info("each {} KV head(s) go to {} ranks of a group, which divide their tokens",
             config.heads.num_kv_heads, model.split.num_sharers());
  }
  for (const std::string& line :
       KvBudget(config, mesh_.ring_size(), pages, settings_.options).lines())
    log_info("{}", line);
}

void Node::run(int64_t max_context, const std::function<void(Engine&)>& client) {
  run(max_context, settings_.storage(), false,
      [&](Engine& engine, const HeldModel&) { client(engine); });
}

// Rank 0 sends the other ranks each run's Storage, and an empty value when there are no more runs.
void Node::run_many(int64_t max_context, const std::function<void(const RunEngine&)>& driver) {
  const auto share = [&](std::optional<Storage> next) {
    return wire::all_gather(control_, next).front();
  };
  if (!is_first()) {
    while (const std::optional<Storage> storage = share(std::nullopt))
      run(max_context, *storage, true, {});
    return;
  }
  bool others_wait = true;  // false if a failed start has thrown on every rank
  try {
    driver([&](const Storage& storage, const auto& client) {
      share(storage);
      others_wait = false;
      run(max_context, storage, true, [&](Engine& engine, const HeldModel& model) {
        others_wait = true;
        client(engine, model);
      });
    });
  } catch (const InputError&) {
    if (others_wait) share(std::nullopt);
    throw;
  }
  share(std::nullopt);
}

void Node::run(int64_t max_context, const Storage& storage, bool measures,
               const std::function<void(Engine&, const HeldModel&)>& client) {
  if (kv_folder_) kv_folder_->close();  // an earlier run's pages must count as stored
  const HeldModel model = held_->hold(storage);
  const ModelConfig& config = model.config;
  const std::unique_ptr<Links> links = connect(model.split);
  EngineSettings engine = settings_.engine;
  engine.max_context = max_context;
  // Caps the default tier sizes: a full context for each running sequence, twice for working sets.
  const int64_t most_useful = engine.scheduler.max_running * 2 * ceil_div(max_context, kPageTokens);
  RankTiers tiers =
      choose_tiers({control_, *device_, model, share_, kv_folder_}, storage.sizes, most_useful);
  const bool keeps_pages = storage.sizes.disk != 0 && kv_folder_ && !kv_folder_->is_temporary();
  if (std::ranges::max(wire::all_gather(control_, int{keeps_pages})) != 0)
    tiers.own.disk.model = held_->identify_pages(model);
  engine.fit_to(config, model.weights, control_.size(), tiers.least, model.split);
  engine.scheduler.max_chunk_rows =
      settings_.max_chunk_rows.value_or(default_chunk_rows(cuda_.has_value(), mesh_.ring_size()));
  if (!settings_.max_chunk_rows) engine.scheduler.streamed_chunk_factor = kStreamedChunkFactor;

  const Vocabulary vocabulary = Vocabulary::of(*checkpoint_);
  Instruments instruments(*device_, config);
  std::unique_ptr<Worker> worker;
  std::string attention_note;
  control_.agree([&] {
    attention_note = device_->prepare_attention(config.heads);
    worker = std::make_unique<Worker>(WorkerParts{*device_, control_, *links, config, model.weights,
                                                  vocabulary, tiers.own,
                                                  measures ? &instruments : nullptr});
  });
  if (is_first() && std::ranges::find(logged_, storage) == logged_.end()) {
    logged_.push_back(storage);
    log_budget(model, tiers.least);
    if (!attention_note.empty()) log_info("{}", attention_note);
  }
  if (cuda_ && !measures) held_->let_go();
  run_rank(*worker, control_, engine, [&](Engine& running) { client(running, model); });
}

}  // namespace sfi
