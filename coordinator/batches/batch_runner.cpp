#include "coordinator/batches/batch_runner.h"

#include <nlohmann/json.hpp>

#include "comm/fuse.h"
#include "common/log.h"
#include "coordinator/http/api_error.h"

namespace sfi {

// What the store refuses is tried again, so a full disk holds a batch up and loses none of it.
void BatchRunner::run(const std::stop_token& stop) {
  constexpr Seconds kPause{0.2};
  const auto attempt = [&](const std::function<void()>& chore) {
    try {
      chore();
    } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): the server is stopping
    } catch (const std::exception& error) {
      if (std::exchange(last_warning_, error.what()) != last_warning_)
        log_warning("a batch is held up: {}", last_warning_);
    }
  };
  for (bool has_more = false; sleep_unless_stopped(has_more ? Seconds(0.001) : kPause, stop);) {
    has_more = false;
    attempt([&] {
      for (const OpenBatch& batch : jobs_.with_store(open_batches))
        attempt([&] { has_more |= advance(batch, stop); });
    });
  }
}

bool BatchRunner::advance(const OpenBatch& batch, const std::stop_token& stop) {
  const std::vector<std::string> unfinished =
      jobs_.with_store([&](JobStore& store) { return unfinished_jobs(store.database(), batch); });
  if (batch.is_cancelling) {
    for (const std::string& id : unfinished) jobs_.cancel(id);
  } else if (batch.next_line < batch.num_lines) {
    if (std::ssize(unfinished) >= 2 * jobs_.settings().max_running) return false;
    start_line(batch, unfinished.empty(), stop);
    return true;
  } else if (!unfinished.empty()) {
    return false;
  }
  jobs_.with_store([&](JobStore& store) { end_batch(store, batch); });
  return false;
}

// A batch's own results may be what fills the store, so it does not wait for room once `is_idle`.
void BatchRunner::start_line(const OpenBatch& batch, bool is_idle, const std::stop_token& stop) {
  const std::string text =
      jobs_.with_store([&](JobStore& store) { return next_request(store.database(), batch); });
  Json parsed = parse_json(text, "the stored line", {1000, INT64_MAX});
  const JsonField line(parsed, "");
  try {
    if (line.at("url").string() != batch.endpoint)
      line.at("url").reject_as_not(fmt::format("the batch's endpoint, {}", batch.endpoint));
    read_files_of_line(parsed, serving_.bodies.reading_for(batch.tenant, stop));
    Request request = read_batch_line(line, text, serving_.model);
    request.party.tenant = batch.tenant;
    serving_.grammars.attach(request);
    jobs_.add(request, {},
              {.id = job_of_line(batch, batch.next_line),
               .parent = batch.id,
               .write = [&](Database& database) { pass_line(database, batch, ""); }});
  } catch (const InputError& error) {
    const HttpResponse response = error_response(error);
    if (response.status >= 500 || (response.status == 429 && !is_idle)) throw;
    const std::string refusal = batch_result(line.at("custom_id").string(), response);
    jobs_.with_store([&](JobStore& store) {
      store.database().transaction([&] { pass_line(store.database(), batch, refusal); });
    });
  }
}

}  // namespace sfi
