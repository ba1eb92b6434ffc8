// The subcommands. Every rank runs the same one; each throws InputError or PeerError.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/job_client.h"
#include "cli/node.h"
#include "cli/question.h"
#include "coordinator/jobs/jobs.h"
#include "measure/bench/bench.h"
#include "measure/eval/eval.h"
#include "measure/text/text_bench.h"

namespace sfi {

struct ServeSettings {
  NodeSettings node{.engine = {.shares_queue = true}};
  std::string host = "127.0.0.1";
  int port = 8000;
  ApiKey key;
  AccessRules access;
  HttpLimits http_limits;
  std::optional<std::string> state_dir;
  JobSettings jobs;
  double drain_timeout = 20;  // Slurm leaves 30 seconds in all
};

struct RunSettings {
  NodeSettings node;
  Question question;
};

struct BatchSettings {
  NodeSettings node;
  std::string input, output;
  std::optional<std::string> encoding;
};

struct CacheSettings {
  std::string action = "show";
  std::optional<std::string> folder;
};

struct BenchCommandSettings {
  NodeSettings node{.chats = false};
  BenchSettings bench;
  std::optional<std::string> file;  // if set, the benchmark runs on this text
  std::optional<std::string> encoding;
  TextBenchSettings text;
  bool random_weights = false;
  bool times_kernels = false;
  bool json = false;

  // With the widest types that are asked for, which the groups must have room for.
  NodeSettings widest_node() const;
};

struct EvalCommandSettings {
  NodeSettings node;
  EvalSettings eval;
  std::vector<std::string> files;
  std::optional<std::string> encoding;
  bool json = false;
};

struct SubmitSettings {
  ServerAddress server;
  Question question;
  std::optional<std::string> model, mode, idempotency_key, custom_id, previous_job;
  std::map<std::string, double> options;  // SfiOptions, by name
  bool sparse_prefill = false;
  bool detach = false;
  bool json = false;
};

struct JobsSettings {
  ServerAddress server;
  std::string action = "list";
  std::optional<std::string> id, status;
  int64_t limit = 50;
  bool json = false;
};

void serve_command(Job& job, const ServeSettings& settings);
void run_command(Job& job, const RunSettings& settings);
void batch_command(Job& job, const BatchSettings& settings);
void check_command(Job& job, const NodeSettings& settings);
void bench_command(Job& job, const BenchCommandSettings& settings);
void text_bench_command(Job& job, const BenchCommandSettings& settings);
void eval_command(Job& job, const EvalCommandSettings& settings);

// These commands run in one process, and load no model.
void cache_command(const CacheSettings& settings);
void submit_command(const SubmitSettings& settings);
void jobs_command(const JobsSettings& settings);

}  // namespace sfi
