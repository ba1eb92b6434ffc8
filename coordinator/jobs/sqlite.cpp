#include "coordinator/jobs/sqlite.h"

#include <sqlite3.h>

#include <cerrno>

#include "common/error.h"

namespace sfi {
namespace {

constexpr int kBusyMilliseconds = 2000;  // someone may be reading it with the sqlite3 program

// The values outlive the statement. A null address would bind NULL, so an empty value gets another.
struct Binder {
  sqlite3_stmt* statement;
  int index;

  int operator()(std::nullptr_t) const { return sqlite3_bind_null(statement, index); }
  int operator()(int64_t value) const { return sqlite3_bind_int64(statement, index, value); }
  int operator()(std::string_view text) const {
    return sqlite3_bind_text64(statement, index, text.empty() ? "" : &text.front(), text.size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  int operator()(std::span<const std::byte> bytes) const {
    return bytes.empty()
               ? sqlite3_bind_zeroblob(statement, index, 0)
               : sqlite3_bind_blob64(statement, index, bytes.data(), bytes.size(), SQLITE_STATIC);
  }
};

}  // namespace

int64_t Database::Row::integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string_view Database::Row::bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

Database::Database(const std::filesystem::path& path)
    : path_(path), handle_(nullptr, sqlite3_close) {
  sqlite3* opened = nullptr;
  const int status = sqlite3_open_v2(path.c_str(), &opened, SQLITE_OPEN_READWRITE, nullptr);
  handle_.reset(opened);
  check(status);
  sqlite3_busy_timeout(opened, kBusyMilliseconds);
}

void Database::check(int status) const {
  if (status == SQLITE_OK || status == SQLITE_ROW || status == SQLITE_DONE) return;
  const int reason =
      status == SQLITE_IOERR || status == SQLITE_CANTOPEN ? sqlite3_system_errno(handle_.get()) : 0;
  if (status == SQLITE_FULL || reason == ENOSPC || reason == EDQUOT) {
    throw InputError(fmt::format("the disk that holds {} is full: free some space", path_.string()),
                     "", "storage_full");
  }
  const char* remedy = "Check the disk and the file's permissions";
  if (status == SQLITE_BUSY) remedy = "Close the program that has it open";
  if (status == SQLITE_CORRUPT || status == SQLITE_NOTADB)
    remedy = "Restore it, or move it away to start with no jobs";
  throw InputError(
      fmt::format("cannot use {}: {}. {}", path_.string(), sqlite3_errmsg(handle_.get()), remedy),
      "", "storage_failed");
}

void Database::run_script(const char* sql) {
  check(sqlite3_exec(handle_.get(), sql, nullptr, nullptr, nullptr));
}

void Database::run(const char* sql, std::initializer_list<Parameter> parameters,
                   const std::function<void(const Row&)>& on_row) {
  sqlite3_stmt* prepared = nullptr;
  check(sqlite3_prepare_v2(handle_.get(), sql, -1, &prepared, nullptr));
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owner(prepared, sqlite3_finalize);
  int index = 0;
  for (const Parameter& parameter : parameters)
    check(std::visit(Binder{prepared, ++index}, parameter));
  int status = SQLITE_ROW;
  while ((status = sqlite3_step(prepared)) == SQLITE_ROW) {
    if (on_row) on_row(Row(prepared));
  }
  check(status);
}

int64_t Database::integer(const char* sql, std::initializer_list<Parameter> parameters) {
  int64_t value = 0;
  run(sql, parameters, [&](const Row& row) { value = row.integer(0); });
  return value;
}

std::string Database::text(const char* sql, std::initializer_list<Parameter> parameters) {
  std::string value;
  run(sql, parameters, [&](const Row& row) { value = row.text(0); });
  return value;
}

void Database::transaction(const std::function<void()>& body) {
  run("BEGIN IMMEDIATE");
  try {
    body();
    run("COMMIT");
  } catch (...) {
    // It fails harmlessly if SQLite has rolled back already.
    sqlite3_exec(handle_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

}  // namespace sfi
