#include "measure/instruments.h"

#include "comm/wire.h"
#include "common/random.h"
#include "coordinator/engine/draft_policy.h"
#include "measure/disk_speed.h"
#include "measure/eval/support_probe.h"

namespace sfi {
namespace {

struct LimitsTask {
  int64_t bytes;
  bool with_disk;
};

class LogitsObserver : public Observer {
 public:
  LogitsObserver(SequenceId id, SendToCoordinator send) : id_(id), send_(std::move(send)) {}

  void on_logits(int32_t position, const std::function<std::vector<float>()>& read) override {
    send_(std::vector{Observation{id_, position, read()}});
  }

 private:
  SequenceId id_;
  SendToCoordinator send_;
};

class ScriptedDrafter : public DraftPolicy {
 public:
  explicit ScriptedDrafter(const DraftScript& script) : script_(script) {}

  int32_t count_fast_drafts(const DraftCosts& costs) const override {
    return script_.count ? std::min(*script_.count, costs.max_drafts)
                         : DraftPolicy::count_fast_drafts(costs);
  }

  void propose(const SequenceText& text, const DraftCosts& costs,
               std::vector<Token>& drafts) override {
    if (!script_.count || script_.copies) DraftPolicy::propose(text, costs, drafts);
    for (uint64_t index = text.answer.size(); Token & draft : drafts) {
      if (random_unit(script_.seed, index++) >= script_.acceptance)
        draft = draft > 0 ? draft - 1 : 1;
    }
  }

  bool is_always_right() const override { return script_.is_always_right; }

 private:
  DraftScript script_;
};

}  // namespace

std::unique_ptr<Observer> Instruments::make_observer(const Admission& admission, Group& group,
                                                     SendToCoordinator send) {
  if (admission.plugin.observer == kObserveSupport)
    return std::make_unique<SupportProbe>(device_, group, config_, std::move(send));
  return std::make_unique<LogitsObserver>(admission.sequence, std::move(send));
}

std::string Instruments::run_task(const std::string& task, PageStore& store) {
  const auto [bytes, with_disk] = wire::decode<LimitsTask>(task);
  expect(bytes == 0 || store.pool().num_pages() == 0, "an empty pool to measure in");
  const DeviceBytes pool = store.pool().layer(0).data.as<std::byte>();
  MachineLimits limits{device_.measure_limits(pool.first(std::min(bytes, pool.size())))};
  if (const auto& disk = store.cold_tiers().disk; disk && with_disk)
    limits.disk_bytes_per_second = measure_disk_speed(disk->folder().path());
  return wire::encode(limits);
}

MachineLimits measure_limits(Engine& engine, int64_t bytes, bool with_disk) {
  MachineLimits total;
  for (const std::string& answer :
       engine.run_on_ranks(wire::encode(LimitsTask{bytes, with_disk}))) {
    const auto limits = wire::decode<MachineLimits>(answer);
    total.bytes_per_second += limits.bytes_per_second;
    total.flops += limits.flops;
    total.disk_bytes_per_second += limits.disk_bytes_per_second;
  }
  return total;
}

void prepend_synthetic(SequenceRequest& request, int32_t num_tokens) {
  request.prompt.insert(request.prompt.begin(), num_tokens, 0);
  request.plugin.supplied_tokens = num_tokens;
}

MakeDrafter scripted_drafts(const DraftScript& script) {
  return [script] { return std::make_unique<ScriptedDrafter>(script); };
}

}  // namespace sfi
