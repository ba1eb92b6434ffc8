#include "coordinator/jobs/job_store.h"

#include <fmt/ranges.h>

#include <bit>
#include <ctime>

#include "common/log.h"
#include "common/utf8.h"

namespace sfi {
namespace {

static_assert(std::endian::native == std::endian::little, "token ids are stored as they lie");

constexpr int64_t kFormatVersion = 3;
// New jobs leave this much of the disk for the results of old ones.
constexpr int64_t kSpareBytes = 8 * kMiB;

// A rollback journal is deleted at each commit, where a write-ahead log would keep erased text.
constexpr const char* kPragmas = R"(
  PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;
  PRAGMA temp_store = MEMORY;)";

// A new store is made in format 1 and then upgraded, so that there is one way to reach each format.
constexpr const char* kSchema = R"(
  CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, url TEXT NOT NULL,
    model TEXT NOT NULL, status TEXT NOT NULL, created_at INTEGER NOT NULL, ended_at INTEGER,
    prompt_tokens INTEGER NOT NULL, prefilled_tokens INTEGER NOT NULL DEFAULT 0,
    generated_tokens INTEGER NOT NULL DEFAULT 0, error TEXT,
    idempotency_key TEXT UNIQUE, digest TEXT,
    suspect INTEGER NOT NULL DEFAULT 0, crashes INTEGER NOT NULL DEFAULT 0,
    furthest INTEGER NOT NULL DEFAULT 0);
  CREATE INDEX by_status ON jobs (status, number);
  CREATE INDEX by_end ON jobs (ended_at, suspect DESC, number);
  CREATE TABLE requests (
    id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    settings TEXT NOT NULL, tokens BLOB NOT NULL);
  CREATE TABLE outputs (
    id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    run TEXT NOT NULL, result TEXT NOT NULL, events TEXT NOT NULL);
  PRAGMA user_version = 1;)";

// A page that loses its last job is listed in the same transaction, so a crash cannot leave it
// behind.
constexpr const char* kUpgradeToFormat2 = R"(
  ALTER TABLE jobs ADD COLUMN tenant BLOB NOT NULL
    DEFAULT x'0000000000000000000000000000000000000000000000000000000000000000';
  CREATE INDEX by_tenant ON jobs (tenant, number);
  CREATE TABLE keys (digest BLOB PRIMARY KEY, tenant BLOB NOT NULL UNIQUE) WITHOUT ROWID;
  CREATE TABLE pages (
    name BLOB NOT NULL, job INTEGER NOT NULL REFERENCES jobs (number) ON DELETE CASCADE,
    PRIMARY KEY (name, job)) WITHOUT ROWID;
  CREATE INDEX pages_by_job ON pages (job);
  CREATE TABLE unused_pages (name BLOB PRIMARY KEY) WITHOUT ROWID;
  CREATE TRIGGER page_is_unused AFTER DELETE ON pages
    WHEN NOT EXISTS (SELECT 1 FROM pages WHERE name = old.name)
    BEGIN INSERT OR IGNORE INTO unused_pages VALUES (old.name); END;
  PRAGMA user_version = 2;)";

// Jobs from before the Selector's last three steps keep the Selector that they were given, and
// completions name their log-probabilities as chats do. Damaged settings fail when their job
// starts.
constexpr const char* kUpgradeToFormat3 = R"(
  UPDATE requests SET settings = json_set(settings,
      '$.body.sfi.follow', 0, '$.body.sfi.memory', 0, '$.body.sfi.recency', 0)
    WHERE CASE WHEN json_valid(settings) THEN json_type(settings, '$.body.sfi.follow') IS NULL END;
  UPDATE requests SET settings = json_set(settings,
      '$.body.top_logprobs', json_extract(settings, '$.body.logprobs'), '$.body.logprobs', json('true'))
    WHERE CASE WHEN json_valid(settings) THEN json_type(settings, '$.body.logprobs') = 'integer' END;
  PRAGMA user_version = 3;)";

constexpr std::string_view kSelectSummaries =
    "SELECT id, url, status, created_at, ended_at, prompt_tokens, prefilled_tokens, "
    "generated_tokens, error, tenant FROM jobs";

std::span<const std::byte> blob_of(const Digest& digest) {
  return std::as_bytes(std::span(digest));
}

Digest digest_of(std::string_view bytes) {
  Digest digest{};
  bytes.copy(reinterpret_cast<char*>(digest.data()), digest.size());
  return digest;
}

// The column is unique over all tenants. No header holds a line break, so a key cannot pose as
// another tenant's.
std::string stored_key(const Tenant& tenant, const Idempotency& idempotency) {
  if (tenant == Tenant{} || idempotency.key.empty()) return idempotency.key;
  return fmt::format("{:02x}\n{}", fmt::join(tenant, ""), idempotency.key);
}

JobSummary summary_of(const Database::Row& row) {
  return {row.text(0),
          row.text(1),
          parse_job_status(row.bytes(2)),
          row.integer(3),
          row.integer(4),
          {row.integer(5), row.integer(6), row.integer(7)},
          row.text(8),
          digest_of(row.bytes(9))};
}

int64_t now() { return std::time(nullptr); }

}  // namespace

JobStore::JobStore(const StateFolder& folder, const ModelFingerprint& fingerprint,
                   int64_t max_bytes)
    : folder_(folder.path()),
      fingerprint_(fingerprint.whole),
      max_bytes_(max_bytes),
      database_(folder.private_file("jobs.db")) {
  database_.run_script(kPragmas);
  const int64_t version = database_.integer("PRAGMA user_version");
  if (version > kFormatVersion) {
    refuse(
        "the jobs in {} have format {}, and this version of sfi reads up to {}: upgrade it, or "
        "choose another --state-dir",
        folder_.string(), version, kFormatVersion);
  }
  if (version == 0) {
    database_.run("PRAGMA auto_vacuum = FULL");
    database_.transaction([&] { database_.run_script(kSchema); });
  }
  if (version < kFormatVersion) {
    database_.transaction([&] {
      if (version < 2) upgrade_from_format_1();
      database_.run_script(kUpgradeToFormat3);
    });
  }
  // A job of format 1 belongs to the first model that has its samples.
  database_.run("UPDATE jobs SET model = ? WHERE model = ? AND ended_at IS NULL",
                {fingerprint_, fingerprint.sampled});
}

// Format 1 keeps no tokens of a job that has ended, so such a job's pages are left to expire.
void JobStore::upgrade_from_format_1() {
  database_.run_script(kUpgradeToFormat2);
  std::vector<std::string> ids;
  database_.run("SELECT id FROM requests", {},
                [&](const Database::Row& row) { ids.push_back(row.text(0)); });
  for (const std::string& id : ids) {
    try {
      add_pages(id, request(id).page_names({}));
    } catch (const InputError& error) {
      if (!error.code().empty()) throw;  // of the disk; a damaged job fails when its turn comes
    }
  }
}

void JobStore::add_pages(const std::string& id, std::span<const Digest> names) {
  const int64_t number = database_.integer("SELECT number FROM jobs WHERE id = ?", {id});
  for (const Digest& name : names)
    database_.run("INSERT OR IGNORE INTO pages VALUES (?, ?)", {blob_of(name), number});
}

std::map<std::string, Tenant> JobStore::assign_tenants(const std::vector<std::string>& keys) {
  std::map<std::string, Tenant> tenants;
  const Tenant first{};
  for (const std::string& key : keys) {
    const Digest digest = sha256("key:" + key);
    database_.run("SELECT tenant FROM keys WHERE digest = ?", {blob_of(digest)},
                  [&](const Database::Row& row) { tenants[key] = digest_of(row.bytes(0)); });
    if (tenants.contains(key)) continue;
    const bool is_first =
        keys.size() == 1 ||
        database_.integer("SELECT count(*) FROM keys WHERE tenant = ?", {blob_of(first)}) == 0;
    tenants[key] = is_first ? first : digest;
    database_.run("INSERT OR REPLACE INTO keys VALUES (?, ?)",
                  {blob_of(digest), blob_of(tenants[key])});
  }
  return tenants;
}

// Only a job that ran alone can be blamed. Getting further than ever starts its count again. A
// job that was a suspect already goes ahead of those that were running beside it.
void JobStore::recover() {
  const int64_t num_running =
      database_.integer("SELECT count(*) FROM jobs WHERE status = 'running'");
  if (num_running == 0) return;
  log_info("{} job(s) were running when the server last stopped: they run again, one at a time",
           num_running);
  const std::string error = fmt::format(
      "the server crashed {} times in a row while this job alone was running and got no further: "
      "see the server's log, then submit it again",
      kMaxCrashes);
  database_.transaction([&] {
    database_.run(R"(UPDATE jobs SET
        crashes = CASE WHEN prefilled_tokens + generated_tokens > furthest THEN ?1 = 1 ELSE crashes + (?1 = 1) END,
        furthest = max(furthest, prefilled_tokens + generated_tokens),
        status = 'queued', suspect = min(suspect + 1, 2), prefilled_tokens = 0, generated_tokens = 0
      WHERE status = 'running')",
                  {num_running});
    database_.run(
        "UPDATE jobs SET status = 'failed', ended_at = ?, error = ? WHERE status = 'queued' AND "
        "crashes >= ?",
        {now(), error, kMaxCrashes});
    database_.run("DELETE FROM requests WHERE id IN (SELECT id FROM jobs WHERE status = 'failed')");
  });
}

void JobStore::check_room(int64_t bytes) {
  const int64_t used =
      database_.integer("PRAGMA page_count") * database_.integer("PRAGMA page_size");
  if (used + bytes > max_bytes_) {
    throw InputError(fmt::format("the job needs {}, and the store holds {} of its limit of {} "
                                 "(--max-job-store-size): delete old jobs, or raise the limit",
                                 format_bytes(bytes), format_bytes(used), format_bytes(max_bytes_)),
                     "", bytes > max_bytes_ ? "job_too_large" : "queue_full");
  }
  // Erasing the job's tokens later takes as much again, for the journal.
  std::error_code unknown;
  if (std::cmp_less(std::filesystem::space(folder_, unknown).available, 2 * bytes + kSpareBytes)) {
    throw InputError(
        fmt::format("the disk that holds {} is full: free some space, or delete old jobs",
                    folder_.string()),
        "", "storage_full");
  }
}

void JobStore::add(const JobSummary& job, const StoredRequest& request,
                   const Idempotency& idempotency) {
  const auto tokens = std::as_bytes(std::span(request.tokens));
  check_room(std::ssize(tokens) + std::ssize(request.settings));
  database_.transaction([&] {
    database_.run(
        R"(INSERT INTO jobs (id, url, model, status, created_at, prompt_tokens, idempotency_key, digest, tenant)
                     VALUES (?, ?, ?, 'queued', ?, ?, nullif(?, ''), ?, ?))",
        {job.id, job.url, fingerprint_, job.created_at, job.progress.prompt_tokens,
         stored_key(job.tenant, idempotency), idempotency.digest, blob_of(job.tenant)});
    database_.run("INSERT INTO requests VALUES (?, ?, ?)", {job.id, request.settings, tokens});
    add_pages(job.id, request.page_names(job.tenant));
  });
}

std::optional<std::string> JobStore::find_repeated(const Tenant& tenant,
                                                   const Idempotency& idempotency) {
  std::optional<std::string> id;
  database_.run(
      "SELECT id, digest FROM jobs WHERE idempotency_key = ?", {stored_key(tenant, idempotency)},
      [&](const Database::Row& row) {
        id = row.text(0);
        if (row.bytes(1) == idempotency.digest) return;
        throw InputError(
            fmt::format(
                "this Idempotency-Key made {} from another body: use a new key for a new job", *id),
            "", "idempotency_key_reused");
      });
  return id;
}

JobSummary JobStore::find(const std::string& id, const std::optional<Tenant>& tenant) {
  std::optional<JobSummary> job;
  database_.run(fmt::format("{} WHERE id = ?", kSelectSummaries).c_str(), {id},
                [&](const Database::Row& row) { job = summary_of(row); });
  if (job && tenant.value_or(job->tenant) == job->tenant) return *std::move(job);
  throw InputError(
      fmt::format(
          "there is no job '{}': it may have been deleted, or have outlived --job-retention",
          excerpt(id)),
      "", "job_not_found");
}

std::vector<JobSummary> JobStore::list(const JobQuery& query) {
  const int64_t end = query.after ? database_.integer("SELECT number FROM jobs WHERE id = ?",
                                                      {find(*query.after, query.tenant).id})
                                  : INT64_MAX;
  const std::string sql =
      fmt::format("{} WHERE tenant = ?4 AND number < ?1 {} ORDER BY number DESC LIMIT ?3",
                  kSelectSummaries, query.status ? "AND status = ?2" : "");
  std::vector<JobSummary> jobs;
  database_.run(
      sql.c_str(),
      {end, name_of(query.status.value_or(JobStatus{})), query.limit, blob_of(query.tenant)},
      [&](const Database::Row& row) { jobs.push_back(summary_of(row)); });
  return jobs;
}

StoredRequest JobStore::request(const std::string& id) {
  StoredRequest request;
  database_.run("SELECT settings, tokens FROM requests WHERE id = ?", {id},
                [&](const Database::Row& row) {
                  request.settings = row.text(0);
                  request.tokens.resize(row.bytes(1).size() / sizeof(Token));
                  row.bytes(1).copy(reinterpret_cast<char*>(request.tokens.data()),
                                    request.tokens.size() * sizeof(Token));
                });
  return request;
}

std::string JobStore::result(const std::string& id) {
  std::string result;
  database_.run("SELECT result FROM outputs WHERE id = ?", {id},
                [&](const Database::Row& row) { result = row.text(0); });
  return result;
}

JobEvents JobStore::events(const std::string& id) {
  JobEvents events;
  database_.run("SELECT run, events FROM outputs WHERE id = ?", {id},
                [&](const Database::Row& row) { events = {row.text(0), row.text(1)}; });
  return events;
}

std::vector<UnfinishedJob> JobStore::unfinished(int64_t limit) {
  std::vector<UnfinishedJob> jobs;
  database_.run(
      R"(SELECT id, suspect, tenant FROM jobs WHERE ended_at IS NULL AND model = ?
         ORDER BY suspect DESC, row_number() OVER (PARTITION BY tenant ORDER BY number), number LIMIT ?)",
      {fingerprint_, limit}, [&](const Database::Row& row) {
        jobs.push_back({row.text(0), row.integer(1) != 0, digest_of(row.bytes(2))});
      });
  return jobs;
}

int64_t JobStore::count_of_other_models() {
  return database_.integer("SELECT count(*) FROM jobs WHERE ended_at IS NULL AND model != ?",
                           {fingerprint_});
}

void JobStore::write_summary(const JobSummary& job) {
  database_.run(
      R"(UPDATE jobs SET status = ?1, ended_at = ?2, prefilled_tokens = ?3, generated_tokens = ?4,
           error = nullif(?5, ''), suspect = suspect * (?3 + ?4 <= furthest)
         WHERE id = ?6 AND ended_at IS NULL)",
      {name_of(job.status), job.has_ended() ? Database::Parameter(job.ended_at) : nullptr,
       job.progress.prefilled_tokens, job.progress.generated_tokens, job.error, job.id});
}

void JobStore::update(std::span<const JobSummary> jobs) {
  if (jobs.empty()) return;
  database_.transaction([&] {
    for (const JobSummary& job : jobs) write_summary(job);
  });
}

void JobStore::finish(const JobSummary& job, std::string_view result, const JobEvents& events,
                      std::span<const Digest> answer_pages) {
  database_.transaction([&] {
    add_pages(job.id, answer_pages);
    write_summary(job);
    database_.run("DELETE FROM requests WHERE id = ?", {job.id});
    database_.run("INSERT INTO outputs VALUES (?, ?, ?, ?)",
                  {job.id, events.run, result, events.lines});
  });
}

void JobStore::erase(const std::string& id) {
  database_.run("DELETE FROM jobs WHERE id = ?", {id});
}

bool JobStore::erase_ended_before(int64_t time) {
  if (database_.integer("SELECT EXISTS (SELECT 1 FROM jobs WHERE ended_at < ?)", {time}) == 0)
    return false;
  database_.run("DELETE FROM jobs WHERE ended_at < ?", {time});
  return true;
}

// A new job may have come to use one meanwhile.
std::vector<Digest> JobStore::unused_pages() {
  std::vector<Digest> names;
  database_.run(
      "SELECT name FROM unused_pages WHERE name NOT IN (SELECT name FROM pages) ORDER BY name", {},
      [&](const Database::Row& row) { names.push_back(digest_of(row.bytes(0))); });
  return names;
}

void JobStore::forget_unused(std::span<const Digest> names) {
  if (names.empty()) return;
  database_.transaction([&] {
    for (const Digest& name : names)
      database_.run("DELETE FROM unused_pages WHERE name = ?", {blob_of(name)});
  });
}

}  // namespace sfi
