#include "coordinator/batches/file_table.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "common/utf8.h"

namespace sfi {
namespace {

constexpr std::string_view kSelectFiles = "SELECT id, name, purpose, bytes, created_at FROM files";

Json file_of(const Database::Row& row) {
  return {{"id", row.text(0)},      {"object", "file"},        {"filename", row.text(1)},
          {"purpose", row.text(2)}, {"bytes", row.integer(3)}, {"created_at", row.integer(4)},
          {"status", "processed"}};
}

}  // namespace

std::string create_file(Database& database, const Tenant& tenant, const std::string& name,
                        const char* purpose) {
  std::string id = new_id("file-");
  database.run("INSERT INTO files (id, tenant, name, purpose, created_at) VALUES (?, ?, ?, ?, ?)",
               {id, blob_of(tenant), name, purpose, std::time(nullptr)});
  return id;
}

void append_to_file(Database& database, const std::string& id, std::string_view bytes) {
  if (bytes.empty()) return;
  database.run("INSERT INTO file_parts SELECT id, bytes, ? FROM files WHERE id = ?",
               {std::as_bytes(std::span(bytes)), id});
  database.run("UPDATE files SET bytes = bytes + ? WHERE id = ?", {std::ssize(bytes), id});
}

Json describe_file(Database& database, const std::string& id, const Tenant& tenant) {
  Json file;
  database.run(fmt::format("{} WHERE id = ? AND tenant = ?", kSelectFiles).c_str(),
               {id, blob_of(tenant)}, [&](const Database::Row& row) { file = file_of(row); });
  if (!file.is_null()) return file;
  throw InputError(
      fmt::format(
          "there is no file '{}': it may have been deleted, or have outlived --job-retention",
          excerpt(id)),
      "", "file_not_found");
}

// `after` may have been deleted since its page was listed, so a missing one starts the list again.
std::vector<Json> list_files(Database& database, const PageQuery& query,
                             const std::optional<std::string>& purpose) {
  const std::string sql = fmt::format(
      R"({} WHERE tenant = ?1 AND ?2 IN ('', purpose)
         AND coalesce(number {} (SELECT number FROM files WHERE id = ?3 AND tenant = ?1), 1)
         ORDER BY number {} LIMIT ?4)",
      kSelectFiles, query.is_oldest_first ? ">" : "<", query.is_oldest_first ? "ASC" : "DESC");
  std::vector<Json> files;
  database.run(sql.c_str(),
               {blob_of(query.tenant), purpose.value_or(""), query.after.value_or(""), query.limit},
               [&](const Database::Row& row) { files.push_back(file_of(row)); });
  return files;
}

std::string file_content(Database& database, const std::string& id) {
  std::string content;
  content.reserve(database.integer("SELECT bytes FROM files WHERE id = ?", {id}));
  database.run("SELECT content FROM file_parts WHERE file = ? ORDER BY first_byte", {id},
               [&](const Database::Row& row) { content += row.bytes(0); });
  return content;
}

}  // namespace sfi
