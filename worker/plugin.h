// How code outside the engine takes part in a rank's work. A server has no plug-in.
#pragma once

#include <functional>
#include <memory>

#include "kvstore/page_store.h"
#include "worker/plan.h"

namespace sfi {

class Group;
struct SpanLayout;

using SendToCoordinator = std::function<void(const WorkerMessage&)>;

// One layer of a slow step, once the ranks' results have been merged.
struct AttendedLayer {
  int layer;  // of the model; only those of full attention are shown
  KvRows pool;
  DeviceSpan<float> queries, partials;  // of all ranks' rows, placed as StepLayout says
};

// Inspects one sequence's attention and logits, on every member of its decoding rank's group.
class Observer {
 public:
  virtual ~Observer() = default;
  // Called for each layer of each slow step in which the sequence samples.
  virtual void on_layer(const SpanLayout& /*span*/, const AttendedLayer& /*layer*/) {}
  // `read` downloads the logits from which the token at `position` was sampled.
  virtual void on_logits(int32_t /*position*/,
                         const std::function<std::vector<float>()>& /*read*/) {}
};

class WorkerPlugin {
 public:
  virtual ~WorkerPlugin() = default;
  // Writes the KV of a page that lies within a sequence's `supplied_tokens`.
  virtual void fill_page(const PagePool& pool, int64_t offset, int32_t first_position) = 0;
  // For a sequence whose PluginRequest names an observer. Only one member's `send` sends.
  virtual std::unique_ptr<Observer> make_observer(const Admission& admission, Group& group,
                                                  SendToCoordinator send) = 0;
  // Answers Engine::run_on_ranks. It may throw InputError.
  virtual std::string run_task(const std::string& task, PageStore& store) = 0;
};

}  // namespace sfi
