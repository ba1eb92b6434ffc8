#include "coordinator/jobs/job_store.h"

#include <fmt/ranges.h>

#include <bit>
#include <ctime>

#include "common/log.h"
#include "common/utf8.h"
#include "coordinator/jobs/store_formats.h"

namespace sfi {
namespace {

static_assert(std::endian::native == std::endian::little, "token ids are stored as they lie");

// New jobs leave this much of the disk for the results of old ones.
constexpr int64_t kSpareBytes = 8 * kMiB;

// A rollback journal is deleted at each commit, where a write-ahead log would keep erased text.
constexpr const char* kPragmas = R"(
  PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;
  PRAGMA temp_store = MEMORY;)";

constexpr std::string_view kSelectSummaries =
    "SELECT id, url, status, created_at, ended_at, prompt_tokens, prefilled_tokens, "
    "generated_tokens, error, tenant, labels FROM jobs";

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
          digest_of(row.bytes(9)),
          row.text(10)};
}

int64_t now() { return std::time(nullptr); }

}  // namespace

Digest digest_of(std::string_view bytes) {
  Digest digest{};
  bytes.copy(reinterpret_cast<char*>(digest.data()), digest.size());
  return digest;
}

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
      if (version < 3) database_.run_script(kUpgradeToFormat3);
      if (version < 4) database_.run_script(kUpgradeToFormat4);
      database_.run_script(kUpgradeToFormat5);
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

int64_t JobStore::used_bytes() {
  return database_.integer("PRAGMA page_count") * database_.integer("PRAGMA page_size");
}

void JobStore::check_room(int64_t bytes) {
  const int64_t used = used_bytes();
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

void JobStore::add_row(const JobSummary& job, const Idempotency& idempotency,
                       const JobOrigin& origin) {
  database_.run(
      R"(INSERT INTO jobs (id, url, model, status, created_at, prompt_tokens, idempotency_key, digest, tenant, parent, labels)
         VALUES (?, ?, ?, 'queued', ?, ?, nullif(?, ''), ?, ?, ?, ?))",
      {job.id, job.url, fingerprint_, job.created_at, job.progress.prompt_tokens,
       stored_key(job.tenant, idempotency), idempotency.digest, blob_of(job.tenant), origin.parent,
       job.labels});
  if (origin.write) origin.write(database_);
}

void JobStore::add(const JobSummary& job, const StoredRequest& request,
                   const Idempotency& idempotency, const JobOrigin& origin) {
  const auto tokens = std::as_bytes(std::span(request.tokens));
  check_room(std::ssize(tokens) + std::ssize(request.settings) + std::ssize(job.labels) +
             origin.bytes);
  database_.transaction([&] {
    add_row(job, idempotency, origin);
    database_.run("INSERT INTO requests VALUES (?, ?, ?)", {job.id, request.settings, tokens});
    add_pages(job.id, request.page_names(job.tenant));
  });
}

void JobStore::add_ended(const JobSummary& job, std::string_view result, const JobOrigin& origin) {
  database_.transaction([&] {
    add_row(job, {}, origin);
    write_summary(job);
    database_.run("INSERT INTO outputs VALUES (?, '', ?, '')", {job.id, result});
  });
}

bool JobStore::has(const std::string& id, const Tenant& tenant, const std::string& parent) {
  return database_.integer("SELECT count(*) FROM jobs WHERE id = ? AND tenant = ? AND parent = ?",
                           {id, blob_of(tenant), parent}) > 0;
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
  if (job && (!tenant || has(id, *tenant, ""))) return *std::move(job);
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
  const std::string sql = fmt::format(
      "{} WHERE tenant = ?4 AND parent = '' AND number < ?1 {} ORDER BY number DESC LIMIT ?3",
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
  return database_.text("SELECT result FROM outputs WHERE id = ?", {id});
}

JobEvents JobStore::events(const std::string& id) {
  JobEvents events;
  database_.run("SELECT run, events FROM outputs WHERE id = ?", {id},
                [&](const Database::Row& row) { events = {row.text(0), row.text(1)}; });
  database_.run("SELECT run, events FROM early_events WHERE id = ? ORDER BY first_byte", {id},
                [&](const Database::Row& row) {
                  events.run = row.text(0);
                  events.lines += row.bytes(1);
                });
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

void JobStore::add_events(std::span<const NewEvents> additions) {
  if (additions.empty()) return;
  database_.transaction([&] {
    for (const auto& [id, first_byte, events] : additions) {
      if (first_byte == 0) database_.run("DELETE FROM early_events WHERE id = ?", {id});
      database_.run("INSERT INTO early_events VALUES (?, ?, ?, ?)",
                    {id, static_cast<int64_t>(first_byte), events.run, events.lines});
    }
  });
}

void JobStore::finish(const JobSummary& job, std::string_view result, const JobEvents& events,
                      std::span<const Digest> answer_pages) {
  database_.transaction([&] {
    add_pages(job.id, answer_pages);
    write_summary(job);
    database_.run("DELETE FROM requests WHERE id = ?", {job.id});
    if (!result.empty() || !events.lines.empty())
      database_.run("DELETE FROM early_events WHERE id = ?", {job.id});
    database_.run("INSERT INTO outputs VALUES (?, ?, ?, ?)",
                  {job.id, events.run, result, events.lines});
  });
}

void JobStore::erase(const std::string& id) {
  database_.run("DELETE FROM jobs WHERE id = ?", {id});
}

bool JobStore::erase_ended_before(int64_t time) {
  const auto erase_any = [&](std::string_view rows) {
    if (database_.integer(fmt::format("SELECT EXISTS (SELECT 1 FROM {})", rows).c_str(), {time}) ==
        0)
      return false;
    database_.run(fmt::format("DELETE FROM {}", rows).c_str(), {time});
    return true;
  };
  erase_any("files WHERE created_at < ?");
  erase_any("batches WHERE ended_at < ?");
  return erase_any(
      "jobs WHERE ended_at < ? AND parent NOT IN (SELECT id FROM batches WHERE ended_at IS NULL)");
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
