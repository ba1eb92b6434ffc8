// The flags of `sfi serve` and `sfi batch`.
#include "cli/flags/flags.h"

namespace sfi {
namespace {

// For the commands that take the API's requests.
void add_request_flags(CLI::App& app, NodeSettings& node) {
  app.add_option("--served-model-name", node.served_model_name,
                 "Its name in the API (default: --model)");
  add_template_flags(app, node);
  add_node_flags(app, node);

  app.option_defaults()->group("Limits");
  EngineSettings& engine = node.engine;
  add_number(app, "--max-running", engine.scheduler.max_running, "Sequences at once", 1, 4096);
  add_number(app, "--max-queued-requests", engine.max_queued_requests,
             "Sequences waiting or running", 1, 1e6);
  add_number(app, "--max-queued-tokens", engine.max_queued_tokens, "Tokens in their prompts", 1,
             1e12);
  add_number(app, "--max-choices", node.limits.max_choices, "n times the prompts of a request", 1,
             1e6);
  add_number(app, "--max-stops", node.limits.max_stops, "Stop strings of a request", 1, 1e4);
  add_number(app, "--max-messages", node.limits.max_messages, "Messages of a chat", 1, 1e9);
  add_number(app, "--max-grammar-seconds", node.limits.max_grammar_seconds,
             "Processor time to compile a schema or grammar", 1, 3600);
  add_convert_flag(app, node.limits.max_convert_seconds);
  add_size(app, "--max-reply-size", node.limits.max_reply_bytes, "A reply that does not stream");
  add_number(app, "--max-json-depth", node.limits.json.max_depth, "Nesting of a body", 4, 1000);
  add_number(app, "--max-json-values", node.limits.json.max_values, "Values in a body", 100, 1e9);
}

}  // namespace

void add_key_flags(CLI::App& app, ApiKey& key) {
  // CLI11 would take an empty value for none.
  app.add_option_function<std::string>(
      "--api-key", [&key](const std::string& text) { key.given = text; },
      "The API's key (default: SFI_API_KEY)");
  app.add_option_function<std::string>(
      "--api-key-file", [&key](const std::string& path) { key.file = path; },
      "File with the key, or a server's keys a line each; wins over --api-key");
}

void add_serve_flags(CLI::App& app, ServeSettings& serve) {
  app.add_option("--host", serve.host, "Address to listen on");
  add_number(app, "--port", serve.port, "Port to listen on; 0 picks a free one", 0, 65535);
  add_key_flags(app, serve.key);
  app.add_option("--allow-origin", serve.access.origins, "Another site whose pages may call, or *")
      ->default_str("");
  app.add_option("--allow-host", serve.access.hosts, "Another name of a loopback server, or *")
      ->default_str("");
  app.add_option("--state-dir", serve.state_dir,
                 "Folder for jobs (default: ~/.local/state/sfi/port-PORT)");
  add_number(app, "--job-retention", serve.jobs.retention, "Seconds to keep a job after it ends", 1,
             1e10);
  add_number(app, "--drain-timeout", serve.drain_timeout,
             "Seconds that running requests get after SIGTERM, SIGHUP or SIGUSR1", 0, 1e6);
  add_request_flags(app, serve.node);

  HttpLimits& http = serve.http_limits;
  add_number(app, "--max-running-jobs", serve.jobs.max_running, "Jobs at once", 1, 4096);
  add_size(app, "--max-job-store-size", serve.jobs.max_store_bytes, "All jobs on the disk");
  add_number(app, "--max-connections", http.max_connections, "Open connections", 1, 1e6);
  add_number(app, "--request-timeout", http.request_timeout, "Seconds to send a request", 0.1, 1e6);
  add_size(app, "--max-body-size", http.max_body_bytes, "One request's body");
  add_size(app, "--max-pending-size", http.max_pending_bytes, "All bodies being read or parsed");
  add_size(app, "--max-unsent-size", http.max_unsent_bytes,
           "What one stream's client has not taken");
}

void add_batch_flags(CLI::App& app, BatchSettings& batch) {
  app.add_option("-i,--input", batch.input, "Lines of {custom_id, url, body}")->required();
  app.add_option("-o,--output", batch.output, "Their results; a rerun adds those that it lacks")
      ->required();
  add_encoding_flag(app, batch.encoding);
  add_request_flags(app, batch.node);
}

void add_cache_flags(CLI::App& app, CacheSettings& cache) {
  app.add_option("action", cache.action, "What to do")->check(CLI::IsMember({"show", "erase"}));
  app.add_option("--kv-dir", cache.folder, "The pages' folder (default: ~/.local/state/sfi/kv)");
}

}  // namespace sfi
