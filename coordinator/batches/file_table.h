// Files in the job store: batches' inputs and results. Each function needs the store to itself, and
// may throw InputError.
#pragma once

#include "coordinator/jobs/job_store.h"

namespace sfi {

struct PageQuery {
  Tenant tenant{};
  std::optional<std::string> after;  // an id
  int64_t limit = 0;
  bool is_oldest_first = false;
};

// These two are for use within a transaction. The first returns the id of a new, empty file.
std::string create_file(Database& database, const Tenant& tenant, const std::string& name,
                        const char* purpose);
void append_to_file(Database& database, const std::string& id, std::string_view bytes);

// Throws the same error for another tenant's file as for one that does not exist.
Json describe_file(Database& database, const std::string& id, const Tenant& tenant);
std::vector<Json> list_files(Database& database, const PageQuery& query,
                             const std::optional<std::string>& purpose);
std::string file_content(Database& database, const std::string& id);

}  // namespace sfi
