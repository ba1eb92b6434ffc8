#include "cli/commands.h"
#include "cli/default_folders.h"
#include "cli/stop_signals.h"
#include "common/log.h"
#include "coordinator/batches/batch_routes.h"
#include "coordinator/batches/batch_runner.h"
#include "coordinator/http/http_server.h"
#include "coordinator/jobs/job_routes.h"
#include "coordinator/responses/response_routes.h"

namespace sfi {
namespace {

// Starts a drain when one is asked for, and says when serving should end.
class Drain {
 public:
  Drain(Engine& engine, const ControlChannel& control, Seconds timeout)
      : engine_(engine), control_(control), timeout_(timeout) {}

  bool is_over() {
    const Stop stop = control_.stop_asked();
    if (stop == Stop::none) return engine_.stop_reason().has_value();
    if (!began_at_) {
      began_at_ = Clock::now();
      engine_.drain();
      if (stop == Stop::drain)
        log_info("draining: running requests have {:g} s to finish", timeout_.count());
    }
    return stop == Stop::at_once || !engine_.has_sequences() ||
           Clock::now() - *began_at_ >= timeout_;
  }

 private:
  Engine& engine_;
  const ControlChannel& control_;
  Seconds timeout_;
  std::optional<Clock::time_point> began_at_;
};

void recover(JobStore& store) {
  try {
    store.recover();
  } catch (const InputError& error) {
    log_warning("{}", error.what());  // the jobs still run again
  }
  if (const int64_t count = store.count_of_other_models()) {
    log_warning("{} job(s) are for another model, and wait until it is served again", count);
  }
}

}  // namespace

void serve_command(Job& job, const ServeSettings& settings) {
  Node node(job, settings.node);
  AccessRules access = settings.access;
  std::unique_ptr<HttpServer> server;
  std::optional<StateFolder> state;
  std::vector<std::string> keys;
  node.on_first_rank([&] {
    keys = settings.key.read_for_server();
    server = std::make_unique<HttpServer>(settings.host, settings.port, settings.http_limits);
    access.loopback = server->is_loopback();
    if (!access.loopback && keys.empty()) {
      log_warning("anyone who can reach {} can use this server: set --api-key", server->url());
    }
    state.emplace(settings.state_dir.value_or(default_state_folder(server->port())));
    log_info("jobs are kept in {}", state->path().string());
  });
  node.open_kv_folder(state ? state->path() / "kv" : "", Keeping::erasable);
  const ServedModel& model = node.load_model();
  std::optional<JobStore> store;
  node.on_first_rank([&] {
    recover(
        store.emplace(*state, model_fingerprint(model.checkpoint), settings.jobs.max_store_bytes));
    access.keys = store->assign_tenants(keys);
  });
  node.check_device();
  const std::vector<RankInfo> ranks = node.describe_ranks();
  const StopSignals signals(node.control());  // until here a signal ends it, and nothing is lost
  node.run(model.max_context, [&](Engine& engine) {
    const std::unique_ptr<HttpServer> owned = std::move(server);  // it must not outlive the engine
    owned->listen();
    Grammars grammars(engine, model);
    Jobs jobs(engine, model, grammars, *store, settings.jobs);
    const BodyReader bodies(model.limits, std::bind_front(find_upload, std::ref(jobs)));
    const Serving serving{engine, model, grammars, bodies};
    const BatchRunner batches(jobs, serving);
    StoredResponses responses(jobs);
    Api api(access);
    api.add(model_routes(serving));
    api.add(response_routes(serving, jobs, responses));
    api.add(text_routes(serving));
    api.add(job_routes(serving, jobs));
    api.add(batch_routes(jobs, model));
    api.add(status_routes(engine, ranks));
    api.add(status_page_routes());
    log_info("ready on {} with a context of {} tokens", owned->url(),
             engine.max_length(model.options));
    Drain drain(engine, node.control(), Seconds(settings.drain_timeout));
    owned->run(
        api, [&] { return drain.is_over(); },
        [&] {
          engine.shut_down();  // its last round shows whether every rank is there
          jobs.stop(!node.control().has_failed());
        });
  });
}

}  // namespace sfi
