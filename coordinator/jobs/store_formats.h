// The job store's tables, as the SQL that makes each format from the one before.
#pragma once

#include <cstdint>

namespace sfi {

inline constexpr int64_t kFormatVersion = 5;

// A new store is made in format 1 and then upgraded, so that there is one way to reach each format.
inline constexpr const char* kSchema = R"(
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
inline constexpr const char* kUpgradeToFormat2 = R"(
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
inline constexpr const char* kUpgradeToFormat3 = R"(
  UPDATE requests SET settings = json_set(settings,
      '$.body.sfi.follow', 0, '$.body.sfi.memory', 0, '$.body.sfi.recency', 0)
    WHERE CASE WHEN json_valid(settings) THEN json_type(settings, '$.body.sfi.follow') IS NULL END;
  UPDATE requests SET settings = json_set(settings,
      '$.body.top_logprobs', json_extract(settings, '$.body.logprobs'), '$.body.logprobs', json('true'))
    WHERE CASE WHEN json_valid(settings) THEN json_type(settings, '$.body.logprobs') = 'integer' END;
  PRAGMA user_version = 3;)";

// An earlier release would run a job without its grammar, so this format also keeps those out.
inline constexpr const char* kUpgradeToFormat4 = R"(
  ALTER TABLE jobs ADD COLUMN parent TEXT NOT NULL DEFAULT '';
  CREATE INDEX by_parent ON jobs (parent, status);
  DROP INDEX by_tenant;
  CREATE INDEX by_tenant ON jobs (tenant, parent, number);
  CREATE TABLE responses (
    id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
    unfinished TEXT NOT NULL, items TEXT NOT NULL);
  CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant BLOB NOT NULL,
    name TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL);
  CREATE INDEX files_by_age ON files (created_at);
  CREATE TABLE file_parts (
    file TEXT NOT NULL REFERENCES files (id) ON DELETE CASCADE, first_byte INTEGER NOT NULL,
    content BLOB NOT NULL, PRIMARY KEY (file, first_byte));
  CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant BLOB NOT NULL,
    model TEXT NOT NULL, fields TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'in_progress',
    num_lines INTEGER NOT NULL, next_line INTEGER NOT NULL DEFAULT 0,
    num_refused INTEGER NOT NULL DEFAULT 0, ended_at INTEGER);
  CREATE INDEX batches_by_end ON batches (ended_at);
  CREATE TABLE batch_lines (
    batch TEXT NOT NULL REFERENCES batches (id) ON DELETE CASCADE, number INTEGER NOT NULL,
    custom_id TEXT NOT NULL, request TEXT NOT NULL, refusal TEXT NOT NULL,
    PRIMARY KEY (batch, number));
  PRAGMA user_version = 4;)";

inline constexpr const char* kUpgradeToFormat5 = R"(
  ALTER TABLE jobs ADD COLUMN labels TEXT NOT NULL DEFAULT '';
  CREATE TABLE conversations (
    id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE, body TEXT NOT NULL);
  CREATE TABLE early_events (
    id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE, first_byte INTEGER NOT NULL,
    run TEXT NOT NULL, events TEXT NOT NULL, PRIMARY KEY (id, first_byte));
  PRAGMA user_version = 5;)";

}  // namespace sfi
